// RoPE on a warp's rows, a unit at a time. See heads/tile_order.h.
#pragma once

#include "heads/tile_order.h"
#include "warp/fragment.cuh"

namespace freenorm::detail {

static_assert(kSwapColumns == kGroupColumns);

// With a plain swap, ptxas copies the whole tile where the branches below join, and spills.
FREENORM_DEVICE void swap_in_place(std::uint32_t& a, std::uint32_t& b) {
  asm volatile("xor.b32 %0, %0, %1; xor.b32 %1, %0, %1; xor.b32 %0, %0, %1;" : "+r"(a), "+r"(b));
}

// Brings the columns of each pair into one unit, or takes them back. `distance` is a pair_distance.
template <int kColumns, int kDistance = 1>
FREENORM_DEVICE void swap_groups(PackedFragment<kColumns>& values, int distance) {
  if constexpr (kDistance < PackedFragment<kColumns>::kGroups) {
    if (distance != kDistance) {
      swap_groups<kColumns, 2 * kDistance>(values, distance);
      return;
    }
    values.for_each([&](std::uint32_t& pair, int group, int half) {
      if (const int other = swapped_group(group, kDistance); other > group) {
        swap_in_place(pair, values.pairs[other][half]);
      }
    });
  }
}

// A lane's angles for one unit.
class UnitAngles {
 public:
  // Starts the loads. `lane_entry` is the lane's in the first half of the unit's rows.
  FREENORM_DEVICE void request(const uint4* lane_entry) {
    rows_ = {__ldca(lane_entry), __ldca(lane_entry + kWarpSize)};
  }

  template <bool kIsInterleaved>
  FREENORM_DEVICE void rotate(Accumulator<kUnitColumns>& unit) const {
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      const uint4 entry = rows_.half[half];
      const std::uint32_t angles[kLaneAngles] = {entry.x, entry.y, entry.z, entry.w};
#pragma unroll
      for (int i = 0; i < kLaneAngles; ++i) {
        const auto [cos, sin] = unpack<Float16>(angles[i]);
        if constexpr (kIsInterleaved) {
          rotate_pair(unit.pairs[i][half].x, unit.pairs[i][half].y, cos, sin);
        } else {
          float2& low = unit.pairs[i / 2][half];
          float2& high = unit.pairs[i / 2 + kUnswappedDistance][half];
          i % 2 == 0 ? rotate_pair(low.x, high.x, cos, sin) : rotate_pair(low.y, high.y, cos, sin);
        }
      }
    }
  }

 private:
  PerRow<uint4> rows_ = {};
};

}  // namespace freenorm::detail
