// The backward kernel's first two warpgroups: all the products, and the pre-norm's backward pass.
//
// Each owns 64 keys, and keeps their gradients in registers for as long as a piece lasts. It finds
// its scores transposed, so that they and their gradient are the first operands of those products.
//
//   scores      = K @ n.T
//   grad_scores = (V @ grad_z.T) * slope(scores)
//   grad_V     += activation(scores) @ grad_z
//   grad_K     += grad_scores @ n
//   grad_n      = grad_scores.T @ K + grad_z        Here each takes 64 columns, and all the keys.
//   grad_q      = the pre-norm's backward pass over grad_n, plus grad_output
#pragma once

#include "attention/backward_storage.cuh"
#include "attention/score_activation.h"
#include "attention/token_writer.cuh"
#include "hopper/wgmma.cuh"

namespace freenorm::detail {

// One warp's 16 keys, and then its 16 rows.
template <class Element>
class KeyOwner {
  using Square = Accumulator<kBoxEdge>;
  using PackedSquare = PackedFragment<kBoxEdge>;
  static_assert(kKeyBoxes == kHeadBoxes && kTileRows == kBoxEdge);

 public:
  FREENORM_DEVICE KeyOwner(const AttentionParams& params, const AttentionBackwardParams& grads,
                           BackwardStorage& storage, const BackwardExchange& exchange, int head,
                           int warp)
      : params_(params),
        grads_(grads),
        storage_(storage),
        exchange_(exchange),
        stages_(storage.stage_ring()),
        keys_(storage.key_ring()),
        options_(params.options),
        panel_(storage.grad_scores[warp]),
        head_(head),
        warp_(warp),
        group_(warp / kWarpsPerGroup) {}

  FREENORM_DEVICE void run() {
    storage_.grad_pre_gain[warp_].clear();
    storage_.grad_pre_bias[warp_].clear();
    for (std::uint32_t tile = 0;; ++tile) {
      index_ = tile % kTileStages;
      wait("a prepared tile", storage_.prepared[index_], tile / kTileStages % 2);
      ticket_ = storage_.tickets[index_];
      if (ticket_.rows == 0) {
        break;
      }
      if (ticket_.starts_piece) {
        keys_.take();
      }
      differentiate();
      if (ends_piece()) {
        store(grads_.grad_v, grad_v_);
        store(grads_.grad_k, grad_k_);
      }
    }
    write(storage_.grad_pre_gain[warp_], grads_.pre_gain_parts);
    write(storage_.grad_pre_bias[warp_], grads_.pre_bias_parts);
  }

 private:
  struct Queries {
    PackedSquare q;
    PerRow<RowScaling> scalings;
  };

  [[nodiscard]] FREENORM_DEVICE TileStage& stage() const { return storage_.stages[index_]; }
  [[nodiscard]] FREENORM_DEVICE bool ends_piece() const { return ticket_.rows <= kTileRows; }
  [[nodiscard]] FREENORM_DEVICE int first_row() const { return warp_ % kWarpsPerGroup * kWarpRows; }

  // The warp's rows, in its warpgroup's columns.
  [[nodiscard]] FREENORM_DEVICE Panel<Element> panel_of(std::byte* tile) const {
    return Panel<Element>(tile + warp_ * kPanelBytes);
  }

  // All the key warps arrive and wait.
  static FREENORM_DEVICE void meet() {
    cutlass::arch::NamedBarrier::sync(kKeyWarps * kWarpSize, 0);
  }

  // The second warpgroup waits, so that the first's results come sooner and it computes while the
  // tensor cores serve the second. The first arrives; they `meet` before it does so again.
  template <class Start>
  FREENORM_DEVICE void in_turns(Start start) const {
    if (group_ == 1) {
      cutlass::arch::NamedBarrier::sync(kKeyWarps * kWarpSize, 1);
    }
    start();
    if (group_ == 0) {
      cutlass::arch::NamedBarrier::arrive(kKeyWarps * kWarpSize, 1);
    }
  }

  FREENORM_DEVICE void differentiate() {
    Square scores = {};
    Square grad_weights = {};
    in_turns([&] {
      start_with_rows(scores, storage_.k, stage().n);
      start_with_rows(grad_weights, storage_.v, stage().grad_z);
    });
    with_score_activation(params_.activation, params_.scale, [&](auto activation) {
      wait_for_multiplies(scores);  // Only here, so that the products hide the jump.
      wait_for_multiplies(grad_weights);
      scores.for_each([&](float2& pair, int group, int half) {
        float2& gradient = grad_weights.pairs[group][half];
        gradient = {gradient.x * activation.slope(pair.x), gradient.y * activation.slope(pair.y)};
        pair = {activation(pair.x), activation(pair.y)};
      });
    });
    panel_.write_all(pack<Element>(grad_weights));
    const PackedSquare weights = pack<Element>(scores);
    const PackedSquare grad_z = panel_of(stage().grad_z).read_all();
    if (grads_.grad_v.wanted()) {
      start_adding(grad_v_, weights, stage().grad_z);
    }
    hand_to_copy_engine();  // And to the tensor cores.
    Square grad_n = unpack<Element>(grad_z);
    const Queries queries = read_queries();  // The next products leave shared memory no time.
    meet();  // Guards reading the scores' gradient, and overwriting the half sums.

    if (grads_.needs_grad_n) {
      start_grad_n(grad_n);
      start_grad_k();
      finish_rows(grad_n, queries);
      store_grad_q(pack<Element>(grad_n));
    } else {
      keys_.release(0, ends_piece());
      start_grad_k();
      finish_products();
      release_stage();
    }
  }

  [[nodiscard]] FREENORM_DEVICE Queries read_queries() const {
    const RowScaling* scalings = storage_.scalings[index_] + first_row();
    return {panel_of(stage().q).read_all(), {scalings[fragment_row(0)], scalings[fragment_row(1)]}};
  }

  FREENORM_DEVICE void start_grad_k() {
    const BoxDescriptor grad_scores(storage_.grad_scores[group_ * kWarpsPerGroup]);
    grads_.grad_k.wanted() ? start_adding(grad_k_, grad_scores, stage().n) : start_nothing();
  }

  FREENORM_DEVICE void finish_products() {
    wait_for_multiplies(grad_k_);
    wait_for_multiplies(grad_v_);
    meet();  // Guards overwriting the scores' gradient, and reading the half sums.
  }

  FREENORM_DEVICE void release_stage() const {
    hand_to_copy_engine();
    stages_.release(index_);
  }

  FREENORM_DEVICE void start_with_rows(Square& product, const std::byte* keys,
                                       const std::byte* rows) const {
    const BoxDescriptor a(keys + group_ * kBoxBytes);
    const BoxDescriptor b(rows);
    start_boxes<Element, kHeadBoxes, Major::K>(
        product, [&](int box) { return a + box * kKeyBoxes * kBoxBytes; },
        [&](int box) { return b + box * kBoxBytes; }, false);
  }

  template <class A>
  FREENORM_DEVICE void start_adding(Accumulator<kHeadSize>& total, const A& a,
                                    const std::byte* rows) const {
    start_boxes<Element, 1, Major::MN>(
        total, [&](int) { return a; }, [&](int) { return BoxDescriptor(rows); },
        !ticket_.starts_piece);
  }

  FREENORM_DEVICE void start_grad_n(Square& grad_n) const {
    const BoxDescriptor a(storage_.grad_scores[0]);
    const BoxDescriptor b(storage_.k + group_ * kKeyBoxes * kBoxBytes);
    start_boxes<Element, kKeyBoxes, Major::MN, Major::MN>(
        grad_n, [&](int box) { return a + box * kBoxBytes; },
        [&](int box) { return b + box * kBoxBytes; }, options_.inner_residual);
  }

  // Turns grad_n into grad_q. The scores' gradient may then be overwritten.
  FREENORM_DEVICE void finish_rows(Square& gradient, const Queries& queries) {
    if (options_.has_pre_norm) {
      through_pre_norm(gradient, queries);
    } else {
      wait_for_grad_n(gradient);
      finish_products();
      add_residual(gradient, {1, 1});
    }
  }

  FREENORM_DEVICE void wait_for_grad_n(Square& grad_n) const {
    wait_for_multiplies<1>(grad_n);
    keys_.release(0, ends_piece());
  }

  // To the gradient times `scales`. It is the last use of the stage.
  FREENORM_DEVICE void add_residual(Square& gradient, PerRow<float> scales) {
    with_flag(options_.outer_residual, [&](auto adds) {
      for_each_strip(gradient, [&](Strip& strip, int group) {
        const Strip residual = adds ? panel_of(stage().grad_output).read(group) : Strip{};
        strip.for_each([&](float2& pair, int in_strip, int half) {
          const float2 addend = residual.pairs[in_strip][half];
          pair = {fmaf(pair.x, scales.half[half], addend.x),
                  fmaf(pair.y, scales.half[half], addend.y)};
        });
      });
    });
    release_stage();
  }

  // All that needs no sums is done while the other heads answer.
  FREENORM_DEVICE void through_pre_norm(Square& gradient, const Queries& queries) {
    const auto& [upper, lower] = queries.scalings.half;
    const PerRow<float> means{upper.mean, lower.mean};
    const PerRow<float> rstd{upper.rstd, lower.rstd};
    const auto centered_at = [&](int group) {
      return centered(unpack<Element>(queries.q.strip(group)), means);
    };
    wait_for_grad_n(gradient);
    if (grads_.needs_pre_affine) {
      through_affine(gradient, rstd, centered_at);
    }
    Square q;
    PerRow<float> products{};
    for_each_strip(q, [&](Strip& strip, int group) {
      strip = centered_at(group);
      add_products(products, gradient.strip(group), strip);
    });
    const float values =
        own_row_sum(lane_sums(gradient, [](float sum, float g) { return sum + g; }));
    const GradientSums head =
        over_head({options_.subtracts_mean ? values : 0, own_row_sum(products) * rstd.own()});
    exchange_.send(head);
    scale_rows(q, rstd);
    add_residual(gradient, rstd);

    const InputGradient own = input_gradient(exchange_.receive(head), params_.columns, rstd.own());
    const PerRow<Correction> rest = share_in_quad(Correction{own.of_normalized, own.offset});
    gradient.for_each([&](float2& pair, int group, int half) {
      const float2 normalized = q.pairs[group][half];
      pair += float2{rest.half[half](normalized.x), rest.half[half](normalized.y)};
    });
  }

  template <class CenteredAt>
  FREENORM_DEVICE void through_affine(Square& gradient, PerRow<float> rstd,
                                      CenteredAt centered_at) const {
    for_each_strip(gradient, [&](Strip& strip, int group) {
      Strip normalized = centered_at(group);
      scale_rows(normalized, rstd);
      storage_.grad_pre_bias[warp_].add(strip, group);
      storage_.grad_pre_gain[warp_].add(strip * normalized, group);
      storage_.norms.pre_gain.template part<kBoxEdge>(group_).scale(strip, group);
    });
  }

  FREENORM_DEVICE GradientSums over_head(GradientSums own) {
    const int row = first_row() + own_row();
    storage_.half_sums[group_][row] = own;
    finish_products();
    return merge(storage_.half_sums[0][row], storage_.half_sums[1][row]);
  }

  FREENORM_DEVICE void store_grad_q(const PackedSquare& grad_q) const {
    const int entry = params_.schedule.sequences.batch_entry(ticket_.sequence);
    RowWriter<Element>(grads_.grad_q, {entry, head_, ticket_.row + first_row(), group_ * kBoxEdge},
                       grads_.needs_grad_q() ? ticket_.rows - first_row() : 0, panel_)
        .store(grad_q);
  }

  FREENORM_DEVICE void store(const KeyGradient& gradient, Accumulator<kHeadSize>& total) const {
    if (!gradient.wanted()) {
      return;
    }
    if (ticket_.starts_sequence && ticket_.ends_sequence) {
      const int first_key = warp_ * kWarpRows;
      RowWriter<Element>(gradient.view, {ticket_.sequence, head_, first_key, 0},
                         static_cast<int>(gradient.view.tokens) - first_key, panel_)
          .store(total);
      return;
    }
    float* part = gradient.part_of(blockIdx.x, ticket_.starts_sequence) +
                  (warp_ * kWarpRows + fragment_row(0)) * kHeadSize + fragment_column(0);
    total.for_each([&](float2 pair, int group, int half) {
      const int place = half * kWarpRows / kHalves * kHeadSize + group * kGroupColumns;
      *reinterpret_cast<float2*>(part + place) = pair;
    });
  }

  FREENORM_DEVICE void write(ColumnTotals<kBoxEdge>& totals, float* parts) const {
    if (parts != nullptr) {
      totals.write(parameter_part(parts, warp_) + group_ * kBoxEdge);
    }
  }

  const AttentionParams& params_;
  const AttentionBackwardParams& grads_;
  BackwardStorage& storage_;
  BackwardExchange exchange_;
  StageRing stages_;
  StageRing keys_;
  BlockOptions options_;
  Panel<Element> panel_;
  int head_;
  int warp_;
  int group_;
  int index_ = 0;  // Of the tile's stage.
  BackwardTicket ticket_;
  Accumulator<kHeadSize> grad_k_;
  Accumulator<kHeadSize> grad_v_;
};

}  // namespace freenorm::detail
