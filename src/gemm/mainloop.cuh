// A consumer warpgroup's multiplication of its own row blocks of a tile.
#pragma once

#include "gemm/loader.cuh"
#include "hopper/wgmma.cuh"

namespace freenorm::detail {

// The members that start K-blocks return with up to two still being multiplied, which cover
// whatever the caller does next. If a tile `is_observed`, the observer sees each K-block of x
// during its multiplication.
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
  FREENORM_DEVICE void begin(bool is_observed) {
    start_k_block(0, is_observed);
    started_ = 1;
  }

  // Continues until `k_blocks` have been started. After `finish`, it does nothing.
  FREENORM_DEVICE void advance_to(int k_blocks, bool is_observed) {
#pragma unroll 1
    for (; started_ < k_blocks; ++started_) {
      retire_older_k_block();
      __builtin_assume(started_ > 0);
      start_k_block(started_, is_observed);
    }
  }

  // Starts all of a tile's K-blocks, with one copy of their code.
  FREENORM_DEVICE void start_all(bool is_observed) {
    started_ = 0;
#pragma unroll 1
    do {
      retire_older_k_block();
      start_k_block(started_, is_observed);
    } while (++started_ < params_.k_blocks);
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
  FREENORM_DEVICE void start_k_block(int k_block, bool is_observed) {
    older_stage_ = pipeline_.latest();
    const std::byte* x = pipeline_.consumer_wait() + first_box_ * kBoxBytes;
    const int offset = pipeline_.latest() * kTile.stage_bytes();
    const auto multiply = [&](auto run_mmas) {
      wgmma_async<Element>(products_, x_ + offset, weights_ + offset, params_.weight_transposed,
                           k_block > 0, run_mmas);
    };
    if (is_observed) {
      observer_.observe(x, k_block, multiply);
    } else {
      multiply(BackToBack{});
    }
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
