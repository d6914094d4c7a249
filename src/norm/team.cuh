// The threads that share a row: all values of threadIdx.x. See team_size and SweepShape.
#pragma once

#include <cuda/std/array>

#include "norm/sweep_shape.h"

namespace freenorm::detail {

template <int kCount>
using Floats = cuda::std::array<float, kCount>;

// A team of over a warp is made of groups: whole warps if it can be, and otherwise halves.
class Team {
  static constexpr int kMostSums = 3;
  static constexpr int kMostGroups = kMaxTeam / kHalfWarp;
  using Buffers = float[2][kMostSums][kMostGroups];

 public:
  static constexpr int kSharedBytes = sizeof(Buffers);

  // Every thread gets the same bits. At `meet()`, at least the team's threads arrive and wait,
  // which guards reading the sums of its groups. Two buffers alternate, so it also guards the
  // overwriting of the sums before.
  template <std::size_t kCount, class Meet>
  FREENORM_DEVICE auto sums(cuda::std::array<float, kCount> values, Meet meet) {
    static_assert(kCount <= kMostSums);
    if (blockDim.x <= kWarpSize) {
      return lane_sums<kMinTeam, kWarpSize>(values, blockDim.x);
    }
    const unsigned group_shift = blockDim.x % kWarpSize == 0 ? 5 : 4;
    const unsigned groups = blockDim.x >> group_shift;
    values = lane_sums<kHalfWarp, kWarpSize>(values, 1U << group_shift);
    auto& buffer = buffers()[buffer_ ^= 1];
    if (threadIdx.x % (1U << group_shift) == 0) {
      for_each<kCount>([&](int i) {
        buffer[i][threadIdx.y * groups + (threadIdx.x >> group_shift)] = values[i];
      });
    }
    meet();
    const unsigned lanes = 1U << (32 - __clz(groups - 1));
    const unsigned group = threadIdx.x & (lanes - 1);
    for_each<kCount>(
        [&](int i) { values[i] = group < groups ? buffer[i][threadIdx.y * groups + group] : 0; });
    return lane_sums<2, kHalfWarp>(values, lanes);
  }

 private:
  static FREENORM_DEVICE Buffers& buffers() {
    __shared__ Buffers shared;
    return shared;
  }

  template <int kCount, class Function>
  static FREENORM_DEVICE void for_each(Function function) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      function(i);
    }
  }

  // Over each run of `lanes`: a power of two from kFewest to kMost.
  template <unsigned kFewest, unsigned kMost, std::size_t kCount>
  static FREENORM_DEVICE auto lane_sums(cuda::std::array<float, kCount> values, unsigned lanes) {
#pragma unroll
    for (unsigned offset = 1; offset < kMost; offset *= 2) {
      if (offset >= kFewest && offset >= lanes) {
        break;
      }
      for_each<kCount>([&](int i) { values[i] += __shfl_xor_sync(kWholeWarp, values[i], offset); });
    }
    return values;
  }

  int buffer_ = 0;
};

}  // namespace freenorm::detail
