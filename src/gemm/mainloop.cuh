// A consumer warpgroup's multiplication of its own row blocks of a tile.
#pragma once

#include "gemm/loader.cuh"
#include "hopper/wgmma.cuh"

namespace freenorm::detail {

// `begin` and `advance_to` return with up to two K-blocks still being multiplied, which cover
// whatever the caller does next. The observer sees each K-block of x during its multiplication.
template <TileShape kTile, class Element, class Observer>
class Mainloop {
 public:
  using Products = Accumulator<kTile.columns>[kTile.own_row_blocks()];

  // `first_box` is the box of x that has the warpgroup's first rows.
  FREENORM_DEVICE Mainloop(const GemmParams& params, Pipeline& pipeline, Observer& observer,
                           int first_box)
      : params_(params),
        pipeline_(pipeline),
        observer_(observer),
        first_box_(first_box),
        x_(pipeline.data(0) + first_box * kBoxBytes),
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

  // Follows the start of the last K-block, and calls `meanwhile` while that is being multiplied.
  template <class Meanwhile>
  FREENORM_DEVICE Products& finish(Meanwhile meanwhile) {
    retire_older_k_block();
    meanwhile();
    cute::warpgroup_wait<0>();
#pragma unroll
    for (auto& product : products_) {
      fence_operand(product);
    }
    pipeline_.consumer_release(pipeline_.latest());
    return products_;
  }

 private:
  FREENORM_DEVICE void start_k_block(int k_block) {
    older_stage_ = pipeline_.latest();
    const std::byte* x = pipeline_.consumer_wait() + first_box_ * kBoxBytes;
    const int offset = pipeline_.latest() * kTile.stage_bytes();
    observer_.observe(x, k_block, [&](auto run_mmas) {
      wgmma_async<Element>(products_, x_ + offset, weights_ + offset, params_.weight_transposed,
                           k_block > 0, run_mmas);
    });
  }

  // A stage is released once the next K-block has been started, which keeps the tensor cores busy
  // during the wait.
  FREENORM_DEVICE void retire_older_k_block() {
    cute::warpgroup_wait<1>();
    pipeline_.consumer_release(older_stage_, started_ > 1);
  }

  const GemmParams& params_;
  Pipeline& pipeline_;
  Observer& observer_;
  int first_box_;
  // x_ and weights_ point into stage 0.
  BoxDescriptor x_;
  BoxDescriptor weights_;
  int started_ = 0;
  int older_stage_ = 0;
  Products products_;
};

}  // namespace freenorm::detail
