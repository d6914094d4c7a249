// One fp32 value for each column of a tile, in shared memory.
#pragma once

#include "warp/fragment.cuh"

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

  // Called by a whole warp. Takes the elements of `source` from `first_column` on, with zeros past
  // its end. Adds `offset` to the elements before column `offset_end`.
  FREENORM_DEVICE void load(const ConstVector& source, int first_column, float offset = 0,
                            int offset_end = kMaxExtent) {
    constexpr int kLaneColumns = kColumns / kWarpSize;
    const auto size = static_cast<int>(source.size);
    const auto column = [&](int i) { return first_column + i * kWarpSize + lane_index(); };
    with_element(source.dtype, [&]<class Element>(Element) {
      Element values[kLaneColumns];  // All loads start before any is used.
#pragma unroll
      for (int i = 0; i < kLaneColumns; ++i) {
        values[i] =
            column(i) < size ? static_cast<const Element*>(source.data)[column(i)] : Element{};
      }
#pragma unroll
      for (int i = 0; i < kLaneColumns; ++i) {
        const auto value = static_cast<float>(values[i]);
        set(column(i) - first_column,
            offset != 0 && column(i) < offset_end ? value + offset : value);
      }
    });
  }

  // The lane's columns of one strip.
  struct Entry {
    float4 values;

    // Sets each element to `combine(element, value, half)`.
    template <class Combine>
    FREENORM_DEVICE void apply(Strip& strip, Combine combine) const {
      strip.for_each([&](float2& pair, int group, int half) {
        pair = {combine(pair.x, group == 0 ? values.x : values.z, half),
                combine(pair.y, group == 0 ? values.y : values.w, half)};
      });
    }
  };

  [[nodiscard]] FREENORM_DEVICE Entry read(int first_group) const {
    return {entries_[first_group / Strip::kGroups * kQuadSize + quad_lane()]};
  }

  template <class Combine>
  FREENORM_DEVICE void apply(Strip& strip, int first_group, Combine combine) const {
    read(first_group).apply(strip, combine);
  }

  FREENORM_DEVICE void add_to(Strip& strip, int first_group) const {
    apply(strip, first_group, [](float element, float value, int) { return element + value; });
  }

  FREENORM_DEVICE void scale(Strip& strip, int first_group) const {
    apply(strip, first_group, [](float element, float value, int) { return element * value; });
  }

  // Part `index` of the vector, when it is divided into parts of kWidth columns.
  template <int kWidth>
  [[nodiscard]] FREENORM_DEVICE const ColumnVector<kWidth>& part(int index) const {
    return reinterpret_cast<const ColumnVector<kWidth>*>(this)[index];
  }

  template <int kWidth>
  [[nodiscard]] FREENORM_DEVICE ColumnVector<kWidth>& part(int index) {
    return reinterpret_cast<ColumnVector<kWidth>*>(this)[index];
  }

 private:
  float4 entries_[kColumns / 4];
};

}  // namespace freenorm::detail
