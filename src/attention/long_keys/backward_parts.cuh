// How the backward kernel's consumer warps find a KV block's part of the gradient of n, and pass it
// to the warp that adds it to global memory.
//
// The product needs both warpgroups' scores, so it runs one tile of queries late. The warpgroups
// then need not sync, and one computes while the tensor cores serve the other.
#pragma once

#include "attention/kv_block.cuh"
#include "attention/long_keys/backward_storage.cuh"
#include "attention/masks/lane_mask.cuh"
#include "hopper/panel.cuh"

namespace freenorm::detail {

// A whole warp calls each member. The warp owns 16 keys, and computes 16 rows of the part.
template <class Element, int kSize>
class GradientParts {
  using Boxes = GradientBoxes<kSize>;

 public:
  FREENORM_DEVICE GradientParts(BackwardBuffers<kSize>& buffers, bool are_wanted, int warp)
      : buffers_(buffers),
        are_wanted_(are_wanted),
        warp_(warp),
        warpgroup_(warp / kWarpsPerGroup) {}

  // Shares the gradient of this tile's scores, and passes on the part of the previous tile. That
  // work runs under the `kOthers` batches that `start_others` begins, which may outlast it.
  template <int kOthers, class Start>
  FREENORM_DEVICE void process_q_tile(const BackwardWorkTile& work_tile, const QueryTileRef& q_tile,
                                      std::uint32_t count, const PackedPanel& grad_scores,
                                      Start start_others) {
    if (are_wanted_) {
      buffers_.score_pipeline.producer_acquire(count);
      Panel<Element>(scores_of(count)[warp_]).write_all(grad_scores);
    }
    // The fence in `complete` also covers the write of grad_scores.
    complete<kOthers>(count - 1, start_others, [] {});
    if (are_wanted_) {
      buffers_.score_pipeline.producer_commit(count);
    }
    // The vote tells the compiler what all lanes know: that they take the same branch.
    const bool has_box =
        Boxes::kIsOneEach || __any_sync(kWholeWarp, Boxes::has_one(warpgroup_, q_tile));
    previous_ = {are_wanted_, are_wanted_ && has_box, work_tile.queries.length + q_tile.position};
  }

  // Passes on the part of a work tile's last tile of queries, whose pipeline count was `count`.
  // Calls `release_keys` as soon as K has been read.
  template <class Release>
  FREENORM_DEVICE void finish_work_tile(std::uint32_t count, Release release_keys) {
    complete<0>(count, [] {}, release_keys);
    previous_ = {};
  }

  // Returns a panel that the warp may use until its next tile of queries.
  [[nodiscard]] FREENORM_DEVICE Panel<Element> borrow_panel() const {
    pipeline().producer_acquire(parts_);
    return Panel<Element>(panel(0));
  }

 private:
  struct PreviousTile {
    bool has_scores = false;
    bool has_box = false;  // This warpgroup computes a box of the tile's part.
    int first_row = 0;
  };

  [[nodiscard]] FREENORM_DEVICE int first_row() const { return warp_ % kWarpsPerGroup * kWarpRows; }
  [[nodiscard]] FREENORM_DEVICE RoundRobinPipeline<1, 1>& pipeline() const {
    return buffers_.sum_pipelines[warpgroup_];
  }
  FREENORM_DEVICE auto& scores_of(std::uint32_t count) const {
    return buffers_.grad_scores[buffers_.score_pipeline.stage_of(count)];
  }
  [[nodiscard]] FREENORM_DEVICE std::byte* panel(int box) const {
    return buffers_.grad_n[warpgroup_][box] + first_row() * kLineBytes;
  }

  // Runs the product for the previous tile's part, if this warpgroup has one. The two branches stay
  // apart up to the end, or the accumulator would need initial values.
  template <int kOthers, class Start, class Done>
  FREENORM_DEVICE void complete(std::uint32_t count, Start start_others, Done when_multiplied) {
    if (!previous_.has_box) {
      start_others();
      when_multiplied();
      buffers_.score_pipeline.consumer_release(count, previous_.has_scores);
      tma_store_fence();  // Lets the tensor cores read the gradient of the scores.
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
    // Rows before zero belong to another sequence. They must be zeroed, since a key may be NaN.
    if (__any_sync(kWholeWarp, previous_.first_row < 0)) {
      LaneMask([&](int row) {
        return Range{0, previous_.first_row + first_row() + row < 0 ? 0 : kBoxColumns};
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
  PreviousTile previous_;
  std::uint32_t parts_ = 0;  // How many parts the warp has passed on.
};

}  // namespace freenorm::detail
