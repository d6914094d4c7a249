// Lays out the streaming backward kernels. The planner is pure, and needs no GPU.
#pragma once

#include "freenorm/backward.h"
#include "host/runtime/device_facts.h"
#include "norm/row_gradient.h"
#include "streaming/streaming_grid.h"

namespace freenorm::detail {

struct StreamingConfig {
  StreamingGrid shape = {};
  std::size_t segment_sums_bytes = 0;
  std::size_t parts_bytes = 0;  // The size of one set's parts.
  Plan plan = {};
  int shared_bytes = 0;  // The most shared memory that one CTA can have.
};

// The layout of the workspace. Each gradient that is wanted has room for the parts of its sums.
struct StreamingWorkspace {
  void* queues = nullptr;
  SegmentSums* segment_sums = nullptr;
  float* grad_norm_weight = nullptr;
  float* grad_norm_bias = nullptr;
  float* grad_bias = nullptr;
  std::size_t bytes = 0;
};

// A call with a block's options has the layout of block_planner.h instead.
StreamingWorkspace lay_out(const NormalizeBackwardArguments& arguments,
                           const StreamingConfig& config, void* workspace);
StreamingWorkspace lay_out(const FoldBackwardArguments& arguments, const StreamingConfig& config,
                           void* workspace);

Plan streaming_plan(Operation operation, std::size_t workspace_bytes);

std::size_t segment_sums_bytes(std::int64_t rows, const StreamingGrid& shape);

StreamingConfig streaming_config(const NormalizeBackwardArguments& arguments,
                                 const DeviceFacts& device);
StreamingConfig streaming_config(const FoldBackwardArguments& arguments, const DeviceFacts& device);

}  // namespace freenorm::detail
