// Lays out the streaming backward kernels. The planner is pure, and needs no GPU.
#pragma once

#include "freenorm/backward.h"
#include "host/runtime/device_facts.h"
#include "streaming/streaming_grid.h"

namespace freenorm::detail {

// The workspace holds any sums of the rows' segments, then the parts of each set of column sums.
struct StreamingConfig {
  StreamingGrid shape = {};
  std::size_t segment_sums_bytes = 0;
  std::size_t parts_bytes = 0;  // The size of one set's parts.
  Plan plan = {};
};

std::size_t segment_sums_bytes(std::int64_t rows, const StreamingGrid& shape);

StreamingConfig streaming_config(const NormalizeBackwardArguments& arguments,
                                 const DeviceFacts& device);
StreamingConfig streaming_config(const FoldBackwardArguments& arguments, const DeviceFacts& device);

}  // namespace freenorm::detail
