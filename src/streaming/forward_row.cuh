// What the streaming norm's kernels share: a row group's row, and its statistics.
#pragma once

#include "device/dependent_launch.cuh"
#include "device/launch.cuh"
#include "norm/pivoted_sums.h"
#include "norm/split_norm.h"
#include "streaming/row_group.cuh"
#include "streaming/streaming_norm.h"

namespace freenorm::detail {

inline Grid grid_of(const ForwardGrid& shape, std::int64_t rows) {
  return {dim3(ceil_div<std::int64_t>(rows, shape.row_groups)),
          dim3(shape.threads_per_row, shape.row_groups)};
}

FREENORM_DEVICE unsigned own_row() { return blockIdx.x * blockDim.y + threadIdx.y; }

// A row group past the last row has no columns, but still joins its warp's shuffles.
FREENORM_DEVICE RowPiece if_row_exists(const StreamingNormParams& params, const RowPiece& piece) {
  return own_row() < params.x.rows ? piece : RowPiece{};
}

// A row with a large mean is measured again around that mean, which is off by a few ulp and so
// serves only as a pivot. Any other row gets a pivot of zero, and the same bits whatever its
// neighbours are.
template <class Segment>
FREENORM_DEVICE Moments row_moments(RowGroup& row_group, Segment& segment, int columns,
                                    bool subtracts_mean) {
  const auto count = static_cast<float>(columns);
  const auto sums_around = [&](float pivot) {
    Sums own;
    segment.for_each([&](float value) { own.add(value - pivot); });
    return row_group.sums(Floats<2>{own.values, own.squares}, [] { __syncthreads(); });
  };
  Floats<2> sums = sums_around(0);
  const float pivot = subtracts_mean ? pivot_for({sums[0], sums[1]}, count) : 0;
  if (__any_sync(kWholeWarp, pivot != 0)) {  // A row group's threads all have the same bits.
    sums = sums_around(pivot);
  }
  return moments_around(pivot, count, subtracts_mean ? sums[0] : 0, sums[1]);
}

// Writes the row's statistics, and returns the scaling that its values get. A thread that holds one
// segment in fp32 has no registers for a SplitNorm.
template <bool kMaySplit>
FREENORM_DEVICE RowScaling leave_statistics(const StreamingNormParams& params, Moments moments) {
  const unsigned row = own_row();
  const RowScaling whole{moments.mean, rstd(moments, params.norm.eps)};
  const bool writes = threadIdx.x == 0 && row < params.x.rows;
  if (writes) {
    if (params.mean != nullptr) {
      params.mean[row] = whole.mean;
    }
    if (params.rstd != nullptr) {
      params.rstd[row] = whole.rstd;
    }
  }
  if (!kMaySplit || params.rest == nullptr) {
    return whole;
  }
  const SplitNorm parts = split_norm(moments, params.norm.eps);
  if (writes) {
    params.rest[row] = parts.rest;
  }
  return parts.coarse;
}

}  // namespace freenorm::detail
