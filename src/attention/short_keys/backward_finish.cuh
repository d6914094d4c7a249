// What a key warp of the backward kernel does after a tile's products.
//
//   grad_q = the pre-norm's backward pass over grad_n, plus grad_output
#pragma once

#include "attention/kv_block.cuh"
#include "attention/short_keys/backward_storage.cuh"
#include "attention/widen.cuh"
#include "hopper/panel.cuh"

namespace freenorm::detail {

// Finishes one warp's 16 rows, in its warpgroup's 64 columns.
template <class Element, bool kIsBare>
class RowFinisher {
 public:
  struct Queries {
    PackedPanel q;
    PerRow<RowScaling> scalings;
  };

  FREENORM_DEVICE RowFinisher(const ShortKeysParams& params, const ShortKeysGradients& grads,
                              BackwardStorage& storage, const BackwardExchange& exchange, int warp)
      : params_(params),
        grads_(grads),
        storage_(storage),
        exchange_(exchange),
        options_(params.options.known<kIsBare>()),
        warp_(warp) {}

  [[nodiscard]] FREENORM_DEVICE Panel<Element> panel_of(std::byte* tile) const {
    return Panel<Element>(tile + warp_ * kPanelBytes);
  }

  [[nodiscard]] FREENORM_DEVICE Queries read_queries(int stage) const {
    const RowScaling* scalings = storage_.scalings[stage] + first_row();
    return {panel_of(storage_.stages[stage].q).read_all(),
            {scalings[fragment_row(0)], scalings[fragment_row(1)]}};
  }

  // Turns grad_n into grad_q. It calls `sync`, a barrier for all the key warps, and then `release`
  // when it has last used the stage. All work that needs no sums is done while the other heads
  // answer.
  template <class Sync, class Release>
  FREENORM_DEVICE void finish(Square& gradient, const Queries& queries, TileStage& stage,
                              bool adds_residual, Sync sync, Release release) {
    if (!options_.has_pre_norm) {
      sync();
      add_residual(gradient, {1, 1}, stage, adds_residual);
      release();
      return;
    }
    const PerRow<float> rstd{queries.scalings.half[0].rstd, queries.scalings.half[1].rstd};
    if (!kIsBare && grads_.needs_pre_affine) {
      through_affine(gradient, queries, rstd);
    }
    Square q;
    PerRow<float> products{};
    for_each_strip(q, [&](Strip& strip, int group) {
      strip = centered_at(queries, group);
      add_products(products, gradient.strip(group), strip);
    });
    const float values =
        own_row_sum(lane_sums(gradient, [](float sum, float g) { return sum + g; }));
    const GradientSums head =
        over_head({options_.subtracts_mean ? values : 0, own_row_sum(products) * rstd.own()}, sync);
    exchange_.send(head);
    scale_rows(q, rstd);
    add_residual(gradient, rstd, stage, adds_residual);
    release();

    const InputGradient own = input_gradient(exchange_.receive(head), params_.columns, rstd.own());
    const PerRow<Correction> rest = share_in_quad(Correction{own.of_normalized, own.offset});
    gradient.for_each([&](float2& pair, int group, int half) {
      const float2 normalized = q.pairs[group][half];
      pair += float2{rest.half[half](normalized.x), rest.half[half](normalized.y)};
    });
  }

  // The totals are the gradients of the pre-norm's parameters. Call clear_totals before the first
  // tile, and leave_totals after each segment.
  FREENORM_DEVICE void clear_totals() const {
    storage_.grad_pre_gain[warp_].clear();
    storage_.grad_pre_bias[warp_].clear();
  }

  FREENORM_DEVICE void leave_totals(int slice, int head) const {
    const ParameterPart part(params_, slice, head, warp_);
    part.take(storage_.grad_pre_gain[warp_], box(), grads_.pre_gain_parts);
    part.take(storage_.grad_pre_bias[warp_], box(), grads_.pre_bias_parts);
  }

 private:
  [[nodiscard]] FREENORM_DEVICE int first_row() const { return warp_ % kWarpsPerGroup * kWarpRows; }
  [[nodiscard]] FREENORM_DEVICE int box() const { return warp_ / kWarpsPerGroup; }

  static FREENORM_DEVICE Strip centered_at(const Queries& queries, int first_group) {
    return centered(widen<Element>(queries.q.strip(first_group)),
                    {queries.scalings.half[0].mean, queries.scalings.half[1].mean});
  }

  FREENORM_DEVICE void through_affine(Square& gradient, const Queries& queries,
                                      PerRow<float> rstd) const {
    for_each_strip(gradient, [&](Strip& strip, int group) {
      Strip normalized = centered_at(queries, group);
      scale_rows(normalized, rstd);
      storage_.grad_pre_bias[warp_].add(strip, group);
      storage_.grad_pre_gain[warp_].add(strip * normalized, group);
      storage_.norms.pre_gain.template part<kBoxColumns>(box()).scale(strip, group);
    });
  }

  template <class Sync>
  FREENORM_DEVICE GradientSums over_head(GradientSums own, Sync sync) const {
    const int row = first_row() + own_row();
    storage_.half_sums[box()][row] = own;
    sync();
    return merge(storage_.half_sums[0][row], storage_.half_sums[1][row]);
  }

  // Multiplies the gradient's rows by `scales`, and adds any outer residual.
  FREENORM_DEVICE void add_residual(Square& gradient, PerRow<float> scales, TileStage& stage,
                                    bool adds_residual) const {
    with_flag(adds_residual, [&](auto adds) {
      for_each_strip(gradient, [&](Strip& strip, int group) {
        const Strip residual = adds ? panel_of(stage.grad_output).read(group) : Strip{};
        strip.for_each([&](float2& pair, int in_strip, int half) {
          const float2 addend = residual.pairs[in_strip][half];
          pair = {fmaf(pair.x, scales.half[half], addend.x),
                  fmaf(pair.y, scales.half[half], addend.y)};
        });
      });
    });
  }

  const ShortKeysParams& params_;
  const ShortKeysGradients& grads_;
  BackwardStorage& storage_;
  BackwardExchange exchange_;
  NormOptions options_;
  int warp_;
};

}  // namespace freenorm::detail
