// A row group is the threads that share a row: all values of threadIdx.x. See row_group_size and
// StreamingGrid.
#pragma once

#include <cuda/std/array>

#include "streaming/streaming_grid.h"

namespace freenorm::detail {

template <std::size_t kCount>
using Floats = cuda::std::array<float, kCount>;

// Of two lanes that differ in `bit`, the lower gets the sum of `low`, and the upper that of `high`.
FREENORM_DEVICE float trade(float low, float high, unsigned bit, unsigned lane = threadIdx.x) {
  const bool is_upper = (lane & bit) != 0;
  return (is_upper ? high : low) + __shfl_xor_sync(kWholeWarp, is_upper ? low : high, bit);
}

// Two or four sums over a run of lanes. Neighbouring lanes take over one sum each, so that one
// shuffle serves them all. A whole warp calls each member.
template <std::size_t kCount>
class SharedSums {
 public:
  static_assert(kCount == 2 || kCount == 4);
  static constexpr unsigned kRoles = kCount;

  [[nodiscard]] static FREENORM_DEVICE unsigned role() { return threadIdx.x % kRoles; }

  // Sums over each run of `lanes`, which is a power of two from kFewest to a warp.
  template <unsigned kFewest>
  static FREENORM_DEVICE SharedSums of(Floats<kCount> values, unsigned lanes) {
    SharedSums sums{trade(values[0], values[1], 1)};
    if constexpr (kCount == 4) {
      sums.own = trade(sums.own, trade(values[2], values[3], 1), 2);
    }
    return sums.template across<kFewest>(lanes);
  }

  // In each run of kLanes lanes, adds up to kMost earlier sums, each of which left kRoles values.
  template <unsigned kLanes, unsigned kMost = kLanes>
  static FREENORM_DEVICE SharedSums of_parts(const float* parts, unsigned count) {
    SharedSums sums{0};
#pragma unroll
    for (unsigned i = 0; i < kMost * kRoles / kLanes; ++i) {
      const unsigned index = i * kLanes + threadIdx.x % kLanes;
      sums.own += index < count * kRoles ? parts[index] : 0;
    }
    return sums.template across<kLanes>(kLanes);
  }

  // Returns all the sums. Every lane of the run gets the same bits.
  [[nodiscard]] FREENORM_DEVICE Floats<kCount> all() const {
    Floats<kCount> values;
#pragma unroll
    for (unsigned i = 0; i < kCount; ++i) {
      values[i] = __shfl_sync(kWholeWarp, own, i, kRoles);
    }
    return values;
  }

  float own;  // The sum for the lane's role.

 private:
  template <unsigned kFewest>
  FREENORM_DEVICE SharedSums across(unsigned lanes) {
#pragma unroll
    for (unsigned offset = kRoles; offset < kWarpSize; offset *= 2) {
      if (offset >= kFewest && offset >= lanes) {
        break;
      }
      own += __shfl_xor_sync(kWholeWarp, own, offset);
    }
    return *this;
  }
};

// A row group of more than a warp has up to 16 subgroups, which are whole warps if possible and
// otherwise half warps.
class RowGroup {
  // Row groups that share warps come in pairs, and never fill a CTA.
  using Buffers = float[2][(kMaxThreadsPerRow / kHalfWarp - 2) * SharedSums<4>::kRoles];

 public:
  static constexpr int kSharedBytes = sizeof(Buffers);

  static FREENORM_DEVICE void prepare() {}

  // Sums `values` over the row group. Every thread gets the same bits. At `sync()`, at least the
  // row group's threads arrive and wait, which guards reading the sums of its subgroups. Two
  // buffers alternate, so it also guards the overwriting of the previous sums. All of a CTA's row
  // groups take the same number of sums.
  template <std::size_t kCount, class Sync>
  FREENORM_DEVICE Floats<kCount> sums(Floats<kCount> values, Sync sync) {
    using Sums = SharedSums<kCount>;
    if (blockDim.x <= kWarpSize) {
      return Sums::template of<kMinThreadsPerRow>(values, blockDim.x).all();
    }
    const unsigned subgroup_shift = blockDim.x % kWarpSize == 0 ? 5 : 4;
    const unsigned subgroups = blockDim.x >> subgroup_shift;
    const Sums of_subgroup = Sums::template of<kHalfWarp>(values, 1U << subgroup_shift);
    float* parts = buffers()[buffer_ ^= 1] + threadIdx.y * subgroups * Sums::kRoles;
    if (threadIdx.x % (1U << subgroup_shift) < Sums::kRoles) {
      parts[(threadIdx.x >> subgroup_shift) * Sums::kRoles + Sums::role()] = of_subgroup.own;
    }
    sync();
    return Sums::template of_parts<kHalfWarp>(parts, subgroups).all();
  }

 private:
  static FREENORM_DEVICE Buffers& buffers() {
    __shared__ Buffers shared;
    return shared;
  }

  int buffer_ = 0;
};

}  // namespace freenorm::detail
