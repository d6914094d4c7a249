// Sums down the columns of a matrix, with the same bits on every run. Ampere and later.
#pragma once

#include <cuda_runtime_api.h>

#include <span>

#include "freenorm/views.h"
#include "streaming/streaming_grid.h"

namespace freenorm::detail {

// Each unit of work leaves a row of `parts`, and a second kernel adds those in a fixed order.
struct ColumnSums {
  Vector totals = {};      // Has size zero when not wanted.
  float* parts = nullptr;  // Has StreamingGrid::parts_bytes() bytes.

  [[nodiscard]] FREENORM_HOST_DEVICE bool wanted() const { return totals.size > 0; }
};

inline constexpr int kMaxColumnSums = 6;

// Adds up each of `sums`, which has `parts` rows that are `part_columns` apart. That may overwrite
// them. Launches nothing if none is wanted.
cudaError_t launch_add_parts(std::span<const ColumnSums> sums, int parts, int part_columns,
                             cudaStream_t stream);

inline cudaError_t launch_add_parts(std::span<const ColumnSums> sums, const StreamingGrid& shape,
                                    cudaStream_t stream) {
  return launch_add_parts(sums, shape.parts(), shape.part_columns(), stream);
}

}  // namespace freenorm::detail
