// The backward kernel's first two warpgroups, which compute all the products.
//
// Each owns 64 keys, and keeps their gradients in registers for as long as a sequence segment
// lasts. It finds its scores transposed, so that they and their gradient are the first operands of
// those products.
//
//   scores      = K @ n.T
//   grad_scores = (V @ grad_z.T) * slope(scores)
//   grad_V     += activation(scores) @ grad_z
//   grad_K     += grad_scores @ n
//   grad_n      = grad_scores.T @ K + grad_z        Here each takes 64 columns, and all the keys.
#pragma once

#include "attention/activate.cuh"
#include "attention/row_writer.cuh"
#include "attention/short_keys/backward_finish.cuh"
#include "attention/widen.cuh"

namespace freenorm::detail {

// One key warp. It owns 16 keys, and computes 16 rows of grad_n.
template <class Element, bool kIsBare, bool kHasKvBlocks>
class KeyOwner {
  using Keys = KvBlock<Element, kHeadSize>;
  static_assert(kKeyBoxes == kHeadBoxes && kTileRows == kBoxRows);

 public:
  FREENORM_DEVICE KeyOwner(const ShortKeysParams& params, const ShortKeysGradients& grads,
                           BackwardStorage& storage, const BackwardExchange& exchange, int head,
                           int warp)
      : params_(params),
        grads_(grads),
        storage_(storage),
        finisher_(params, grads, storage, exchange, warp),
        stages_(storage.tile_pipeline()),
        options_(params.options.known<kIsBare>()),
        panel_(storage.grad_scores[warp]),
        head_(head),
        warp_(warp),
        warpgroup_(warp / kWarpsPerGroup) {}

  FREENORM_DEVICE void run() {
    finisher_.clear_totals();
    for (std::uint32_t tile = 0;; ++tile) {
      index_ = tile % kTileStages;
      wait("a prepared tile", storage_.prepared[index_], tile / kTileStages % 2);
      info_ = storage_.tile_infos[index_];
      info_.tag = info_.tag.known<kHasKvBlocks>();
      if (info_.rows == 0) {
        break;
      }
      if (info_.tag.starts_segment()) {
        storage_.keys.consumer_wait(segments_++);
      }
      differentiate();
      if (ends_segment()) {
        store(grads_.grad_v, grad_v_);
        store(grads_.grad_k, grad_k_);
        finisher_.leave_totals(info_.tag.slice(), head_);
      }
    }
  }

 private:
  [[nodiscard]] FREENORM_DEVICE TileStage& stage() const { return storage_.stages[index_]; }
  [[nodiscard]] FREENORM_DEVICE bool ends_segment() const { return info_.rows <= kTileRows; }
  [[nodiscard]] FREENORM_DEVICE int first_row() const { return warp_ % kWarpsPerGroup * kWarpRows; }

  // All the key warps arrive and wait.
  static FREENORM_DEVICE void sync() {
    cutlass::arch::NamedBarrier::sync(kKeyWarps * kWarpSize, 0);
  }

  // Calls `start` in the first warpgroup before the second, so that the first gets its results
  // sooner and computes while the tensor cores serve the second. The first warpgroup arrives, and
  // the second waits. Both call `sync` before the first arrives again.
  template <class Start>
  FREENORM_DEVICE void in_warpgroup_order(Start start) const {
    if (warpgroup_ == 1) {
      cutlass::arch::NamedBarrier::sync(kKeyWarps * kWarpSize, 1);
    }
    start();
    if (warpgroup_ == 0) {
      cutlass::arch::NamedBarrier::arrive(kKeyWarps * kWarpSize, 1);
    }
  }

  FREENORM_DEVICE void differentiate() {
    Square scores = {};
    Square grad_probs = {};
    in_warpgroup_order([&] {
      Keys::start_with_tile(scores, storage_.k, warpgroup_, stage().n);
      Keys::start_with_tile(grad_probs, storage_.v, warpgroup_, stage().grad_z);
    });
    with_score_activation(params_.activation, params_.scale, [&](auto activation) {
      // The waits come after the jump to the activation, so that the products hide that jump.
      wgmma_wait(scores);
      wgmma_wait(grad_probs);
      activate(scores, grad_probs, activation);
    });
    panel_.write_all(pack<Element>(grad_probs));
    const PackedPanel probs = pack<Element>(scores);
    const PackedPanel grad_z = finisher_.panel_of(stage().grad_z).read_all();
    if (grads_.grad_v.wanted()) {
      Keys::start_adding(grad_v_, probs, stage().grad_z, !info_.tag.starts_segment());
    }
    tma_store_fence();  // Lets the tensor cores read the gradient of the scores.
    Square grad_n = widen<Element>(grad_z);
    // q is read now, because the next products take all of shared memory's bandwidth.
    const auto queries = finisher_.read_queries(index_);
    sync();  // Guards reading the scores' gradient, and overwriting the half sums.

    if (grads_.needs_grad_n) {
      Keys::start_grad_n(grad_n, storage_.grad_scores[0], storage_.k, warpgroup_,
                         options_.inner_residual && info_.has_first_keys());
      start_grad_k();
      wgmma_wait<1>(grad_n);
      storage_.keys.consumer_release(segments_ - 1, ends_segment());
      finisher_.finish(
          grad_n, queries, stage(), options_.outer_residual && info_.has_first_keys(),
          [&] { finish_products(); }, [&] { release_stage(); });
      store_grad_q(pack<Element>(grad_n));
    } else {
      storage_.keys.consumer_release(segments_ - 1, ends_segment());
      start_grad_k();
      finish_products();
      release_stage();
    }
  }

  FREENORM_DEVICE void start_grad_k() {
    const BoxDescriptor grad_scores(storage_.grad_scores[warpgroup_ * kWarpsPerGroup]);
    grads_.grad_k.wanted()
        ? Keys::start_adding(grad_k_, grad_scores, stage().n, !info_.tag.starts_segment())
        : wgmma_commit_empty();
  }

  FREENORM_DEVICE void finish_products() {
    wgmma_wait(grad_k_);
    wgmma_wait(grad_v_);
    sync();  // Guards overwriting the scores' gradient, and reading the half sums.
  }

  FREENORM_DEVICE void release_stage() const {
    tma_store_fence();
    stages_.consumer_release(index_);
  }

  FREENORM_DEVICE void store_grad_q(const PackedPanel& grad_q) const {
    const int entry = params_.schedule.sequences.batch_entry(info_.sequence);
    RowWriter<Element>(grads_.grad_q,
                       {entry, head_, info_.row + first_row(), warpgroup_ * kBoxColumns},
                       grads_.needs_grad_q() ? info_.row + info_.rows : 0, panel_)
        .store_or_add(grad_q, !info_.has_first_keys());
  }

  FREENORM_DEVICE void store(const KeyGradient& gradient, Accumulator<kHeadSize>& total) const {
    if (!gradient.wanted()) {
      return;
    }
    const int first_key = info_.first_key() + warp_ * kWarpRows;
    if (info_.tag.starts_sequence() && info_.tag.ends_sequence()) {
      RowWriter<Element>(gradient.view, {info_.sequence, head_, first_key, 0},
                         static_cast<int>(gradient.view.tokens), panel_)
          .store(total);
      return;
    }
    const int stretch = info_.tag.slice() / params_.schedule.slices_per_stretch;
    float* part = gradient.part_of(stretch * params_.heads + head_, info_.tag.starts_sequence()) +
                  (first_key + fragment_row(0)) * kHeadSize + fragment_column(0);
    total.for_each([&](float2 pair, int group, int half) {
      const int place = half * kWarpRows / kHalves * kHeadSize + group * kGroupColumns;
      *reinterpret_cast<float2*>(part + place) = pair;
    });
  }

  const ShortKeysParams& params_;
  const ShortKeysGradients& grads_;
  BackwardStorage& storage_;
  RowFinisher<Element, kIsBare> finisher_;
  Pipeline stages_;
  NormOptions options_;
  Panel<Element> panel_;
  int head_;
  int warp_;
  int warpgroup_;
  std::uint32_t segments_ = 0;  // How many segments have started.
  int index_ = 0;               // The stage that holds the current tile.
  BackwardTileInfo info_;
  Accumulator<kHeadSize> grad_k_;
  Accumulator<kHeadSize> grad_v_;
};

}  // namespace freenorm::detail
