// Sums down the columns of the strips that one warp sees, for a parameter's gradient.
#pragma once

#include "hopper/fragment.cuh"
#include "norm/team.cuh"

namespace freenorm::detail {

// In shared memory. Each member is for a whole warp, in which a column always falls to one lane.
template <int kColumns>
class ColumnTotals {
 public:
  FREENORM_DEVICE void clear() {
    for_each_own([&](int column) { totals_[column] = 0; });
  }

  FREENORM_DEVICE void add(Strip strip, int first_group) {
    const auto of_group = [&](int group) {
      const auto& [upper, lower] = strip.pairs[group];
      return trade(upper.x + lower.x, upper.y + lower.y, kQuadSize);
    };
    float sum = trade(of_group(0), of_group(1), 2 * kQuadSize);
    sum += __shfl_xor_sync(kWholeWarp, sum, kHalfWarp);
    if (lane_index() < kHalfWarp) {
      totals_[first_group * kGroupColumns + own_column()] += sum;
    }
  }

  FREENORM_DEVICE void write(float* destination) {
    for_each_own([&](int column) { destination[column] = totals_[column]; });
  }

 private:
  // Within a strip.
  static FREENORM_DEVICE int own_column() {
    const int lane = fresh_lane_index();
    return lane / (2 * kQuadSize) * kGroupColumns + lane % kQuadSize * 2 + lane / kQuadSize % 2;
  }

  template <class Function>
  static FREENORM_DEVICE void for_each_own(Function function) {
    if (fresh_lane_index() < kHalfWarp) {
#pragma unroll
      for (int first = 0; first < kColumns; first += 2 * kGroupColumns) {
        function(first + own_column());
      }
    }
    __syncwarp();
  }

  float totals_[kColumns];
};

}  // namespace freenorm::detail
