// Sums down the columns of the strips that one warp sees, for a parameter's gradient.
#pragma once

#include <utility>

#include "streaming/row_group.cuh"
#include "warp/fragment.cuh"

namespace freenorm::detail {

// The totals live in shared memory. A whole warp calls each member. A lane has a total of its own
// in each strip: one column, over half of the rows. So adding takes no branch, and strips overlap.
template <int kColumns>
class ColumnTotals {
 public:
  FREENORM_DEVICE void clear() {
#pragma unroll
    for (auto& strip : totals_) {
      strip[fresh_lane_index()] = 0;
    }
  }

  FREENORM_DEVICE void add(Strip strip, int first_group) {
    const int lane = fresh_lane_index();
    const auto of_group = [&](int group) {
      const auto& [upper, lower] = strip.pairs[group];
      return trade(upper.x + lower.x, upper.y + lower.y, kQuadSize, lane);
    };
    totals_[first_group / Strip::kGroups][lane] +=
        trade(of_group(0), of_group(1), 2 * kQuadSize, lane);
  }

  // Adds the totals to sums that no other warp adds to, and clears them. The addition is atomic
  // only so that the warp need not wait for a load.
  FREENORM_DEVICE void move_to(float* sums) {
    const int lane = fresh_lane_index();
    const int column =
        lane / (2 * kQuadSize) * kGroupColumns + lane % kQuadSize * 2 + lane / kQuadSize % 2;
#pragma unroll
    for (int strip = 0; strip < kColumns / kStripColumns; ++strip) {
      const float own = std::exchange(totals_[strip][lane], 0);
      const float total = own + __shfl_xor_sync(kWholeWarp, own, kHalfWarp);
      if (lane < kHalfWarp) {
        atomicAdd(&sums[strip * kStripColumns + column], total);
      }
    }
  }

 private:
  static constexpr int kStripColumns = Strip::kGroups * kGroupColumns;

  float totals_[kColumns / kStripColumns][kWarpSize];
};

}  // namespace freenorm::detail
