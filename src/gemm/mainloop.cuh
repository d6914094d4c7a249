// A consumer warpgroup's multiplication of its 64 rows of a tile.
#pragma once

#include "gemm/loader.cuh"
#include "hopper/wgmma.cuh"

namespace freenorm::detail {

// `begin` and `advance_to` return with up to two K-blocks still being multiplied, which cover
// whatever the caller does next. The observer sees each box of x during its multiplication.
template <TileShape kTile, class Element, class Observer>
class Mainloop {
 public:
  FREENORM_DEVICE Mainloop(const GemmParams& params, Pipeline& pipeline, Observer& observer,
                           int warp)
      : params_(params),
        pipeline_(pipeline),
        observer_(observer),
        warpgroup_(warp / kWarpsPerGroup),
        x_(pipeline.data(0) + warpgroup_ * kBoxBytes),
        weights_(pipeline.data(0) + kTile.x_boxes() * kBoxBytes) {}

  // Starts a tile's first K-block.
  FREENORM_DEVICE void begin() {
    start_k_block(0);
    started_ = 1;
  }

  // Continues until `k_blocks` have been started. After `finish`, it does nothing.
  FREENORM_DEVICE void advance_to(int k_blocks) {
#pragma unroll 1
    for (; started_ < k_blocks; ++started_) {
      retire_older_k_block();
      __builtin_assume(started_ > 0);
      start_k_block(started_);
    }
  }

  FREENORM_DEVICE void start_remaining_k_blocks() {
    const bool skews = kTile.consumer_warpgroups() == 2 && params_.interleave.skews;
    if (skews && warpgroup_ == 1) {
      advance_to(params_.k_blocks - kSkewKBlocks);
      cutlass::arch::NamedBarrier::sync(kTile.consumer_threads(), kSkewBarrier);
    }
    advance_to(params_.k_blocks);
    if (skews && warpgroup_ == 0) {
      cutlass::arch::NamedBarrier::arrive(kTile.consumer_threads(), kSkewBarrier);
    }
  }

  // Follows start_remaining_k_blocks. Calls `meanwhile` while the last K-block is being multiplied.
  template <class Meanwhile>
  FREENORM_DEVICE Accumulator<kTile.columns>& finish(Meanwhile meanwhile) {
    retire_older_k_block();
    meanwhile();
    observer_.conclude();
    wgmma_wait(tile_);
    pipeline_.consumer_release(pipeline_.latest());
    return tile_;
  }

 private:
  // Warpgroup 0 arrives and warpgroup 1 waits. Guards no data: see kSkewKBlocks.
  static constexpr std::uint32_t kSkewBarrier = 0;

  FREENORM_DEVICE void start_k_block(int k_block) {
    older_stage_ = pipeline_.latest();
    const std::byte* stage = pipeline_.consumer_wait();
    const int offset = pipeline_.latest() * kTile.stage_bytes();
    observer_.observe(stage + warpgroup_ * kBoxBytes, k_block, [&](auto run_mmas) {
      wgmma_async<Element>(tile_, x_ + offset, weights_ + offset, params_.weight_transposed,
                           k_block > 0, run_mmas);
    });
  }

  FREENORM_DEVICE void retire_older_k_block() {
    wgmma_wait_for_earlier();
    pipeline_.consumer_release(older_stage_, started_ > 1);
  }

  const GemmParams& params_;
  Pipeline& pipeline_;
  Observer& observer_;
  int warpgroup_;
  // x_ and weights_ point into stage 0.
  BoxDescriptor x_;
  BoxDescriptor weights_;
  int started_ = 0;
  int older_stage_ = 0;
  Accumulator<kTile.columns> tile_;
};

}  // namespace freenorm::detail
