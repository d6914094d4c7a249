// Applies the window mask to a tile of scores.
#pragma once

#include "attention/long_keys/window_mask.h"
#include "hopper/fragment.cuh"

namespace freenorm::detail {

// Has a bit for each of a lane's elements in a tile of up to 128 columns, which is set if the
// element's row sees its column. One instruction turns several such bits into predicates.
class LaneMask {
 public:
  // `seen(row)` gives the columns for each of a warp's rows.
  template <class Seen>
  FREENORM_DEVICE explicit LaneMask(Seen seen) {
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      const Range columns = seen(fragment_row(half));
      bits_.half[half] = before(columns.end) & ~before(columns.begin);
    }
  }

  template <int kColumns>
  FREENORM_DEVICE void hide(Accumulator<kColumns>& tile, float fill) const {
    tile.for_each([&](float2& pair, int group, int half) {
      const auto sees = [&](int i) { return (bits_.half[half] & 1U << (2 * group + i)) != 0; };
      pair = {sees(0) ? pair.x : fill, sees(1) ? pair.y : fill};
    });
  }

 private:
  static FREENORM_DEVICE std::uint32_t before(int column) {
    const unsigned ahead = max(column - fragment_column(0), 0);
    const unsigned elements = ahead / kGroupColumns * 2 + min(ahead % kGroupColumns, 2U);
    return __funnelshift_lc(~0U, 0, elements);
  }

  PerRow<std::uint32_t> bits_;
};

}  // namespace freenorm::detail
