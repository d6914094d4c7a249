// How the backward kernel's computing warps find a block's part of the gradient of n, and pass it
// to their adder.
//
// The product needs both warpgroups' scores, so it comes a step late. Then they need not meet, and
// one computes while the tensor cores serve the other.
#pragma once

#include "attention/kv_block.cuh"
#include "attention/long_keys/backward_storage.cuh"
#include "attention/long_keys/lane_mask.cuh"
#include "hopper/panel.cuh"

namespace freenorm::detail {

// Each member is for a whole warp, which has 16 keys, and in the product 16 rows.
template <class Element, int kSize>
class GradientParts {
  using Boxes = GradientBoxes<kSize>;

 public:
  FREENORM_DEVICE GradientParts(BackwardBuffers<kSize>& buffers, bool are_wanted, int warp)
      : buffers_(buffers),
        are_wanted_(are_wanted),
        warp_(warp),
        warpgroup_(warp / kWarpsPerGroup) {}

  // Shares a step's gradient of the scores, and passes on the part of the step before. That work
  // runs under the `kOthers` batches that `start_others` begins, which may outlast it.
  template <int kOthers, class Start>
  FREENORM_DEVICE void process_q_tile(const BackwardWorkTile& work_tile, const QueryTileRef& q_tile,
                                      std::uint32_t count, const PackedPanel& grad_scores,
                                      Start start_others) {
    if (are_wanted_) {
      buffers_.score_pipeline.producer_acquire(count);
      Panel<Element>(scores_of(count)[warp_]).write_all(grad_scores);
    }
    complete<kOthers>(count - 1, start_others, [] {});  // Its fence also covers that write.
    if (are_wanted_) {
      buffers_.score_pipeline.producer_commit(count);
    }
    last_ = {are_wanted_, are_wanted_ && Boxes::has_one(warpgroup_, q_tile),
             work_tile.queries.length + q_tile.position};
  }

  // After a job's last step, which had this turn. Calls `release_keys` as soon as it can.
  template <class Release>
  FREENORM_DEVICE void finish_work_tile(std::uint32_t count, Release release_keys) {
    complete<0>(count, [] {}, release_keys);
    last_ = {};
  }

  // One that the warp may use until its next step.
  [[nodiscard]] FREENORM_DEVICE Panel<Element> borrow_panel() const {
    pipeline().producer_acquire(parts_);
    return Panel<Element>(panel(0));
  }

 private:
  struct PreviousTile {
    bool has_scores = false;
    bool has_box = false;  // For this warpgroup.
    int first_row = 0;
  };

  [[nodiscard]] FREENORM_DEVICE int first_row() const { return warp_ % kWarpsPerGroup * kWarpRows; }
  [[nodiscard]] FREENORM_DEVICE auto& pipeline() const {
    return buffers_.sum_pipelines[warpgroup_];
  }
  [[nodiscard]] FREENORM_DEVICE auto& scores_of(std::uint32_t count) const {
    return buffers_.grad_scores[buffers_.score_pipeline.stage_of(count)];
  }
  [[nodiscard]] FREENORM_DEVICE std::byte* panel(int box) const {
    return buffers_.grad_n[warpgroup_][box] + first_row() * kLineBytes;
  }

  // The branches stay apart up to the end, or the accumulator would need initial values.
  template <int kOthers, class Start, class Done>
  FREENORM_DEVICE void complete(std::uint32_t count, Start start_others, Done when_multiplied) {
    if (!last_.has_box) {
      start_others();
      when_multiplied();
      buffers_.score_pipeline.consumer_release(count, last_.has_scores);
      tma_store_fence();  // Here, to the tensor cores.
      return;
    }
    Square part = {};
    buffers_.score_pipeline.consumer_wait(count);
    KvBlock<Element, kSize>::start_grad_n(part, scores_of(count)[0], buffers_.k,
                                          Boxes::of(warpgroup_), false);
    start_others();
    pipeline().producer_acquire(parts_);
    wgmma_wait<kOthers>(part);
    when_multiplied();
    buffers_.score_pipeline.consumer_release(count);
    pass_on(part);
  }

  FREENORM_DEVICE void pass_on(Square& part) {
    if (last_.first_row < 0) {  // Those rows are another sequence's, and a key may be NaN.
      LaneMask([&](int row) {
        return Range{0, last_.first_row + first_row() + row < 0 ? 0 : kBoxColumns};
      }).hide(part, 0);
    }
    constexpr int kGroups = Panel<float>::kGroups;
    for_each_strip(part, [&](Strip& strip, int group) {
      Panel<float>(panel(group / kGroups)).write_interleaved(strip, group % kGroups);
    });
    tma_store_fence();
    pipeline().producer_commit(parts_++);
  }

  BackwardBuffers<kSize>& buffers_;
  bool are_wanted_;
  int warp_;
  int warpgroup_;
  PreviousTile last_;
  std::uint32_t parts_ = 0;  // That it has passed on.
};

}  // namespace freenorm::detail
