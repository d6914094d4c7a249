// One fp32 value for each column of a tile, in shared memory.
#pragma once

#include "hopper/fragment.cuh"

namespace freenorm::detail {

// The tensor cores leave little of shared memory's bandwidth, so values are ordered for one load to
// give a lane its columns of a whole strip.
template <int kColumns>
class ColumnVector {
 public:
  FREENORM_DEVICE void set(int column, float value) {
    const int group = column / kGroupColumns;
    const int entry = group / 2 * kQuadSize + column % kGroupColumns / 2;
    reinterpret_cast<float*>(&entries_[entry])[group % 2 * 2 + column % 2] = value;
  }

  // Sets each element of the strip that starts at `first_group` to `combine(element, value)`.
  template <class Combine>
  FREENORM_DEVICE void apply(Strip& strip, int first_group, Combine combine) const {
    const float4 entry = entries_[first_group / Strip::kGroups * kQuadSize + quad_lane()];
    strip.for_each([&](float2& pair, int group, int) {
      pair = {combine(pair.x, group == 0 ? entry.x : entry.z),
              combine(pair.y, group == 0 ? entry.y : entry.w)};
    });
  }

 private:
  float4 entries_[kColumns / 4];
};

}  // namespace freenorm::detail
