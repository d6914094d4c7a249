// Applies the window mask and the boolean mask to a tile of scores.
#pragma once

#include "attention/masks/block_mask.h"
#include "warp/fragment.cuh"

namespace freenorm::detail {

// Called by a whole producer warp, some tiles ahead. Brings a tile's bits to where the consumers
// will find them quickly, as those have no registers to load them early.
template <int kColumns>
FREENORM_DEVICE void prefetch_bits(const MaskSide<kColumns>& side, std::uint32_t bit_set) {
  constexpr int kSectorWords = 8;
  if (bit_set != kNoBits) {
#pragma unroll
    for (int pass = 0; pass < side.kLaneWords; ++pass) {
      const auto* sector =
          side.lane_bits(bit_set, 0) + (pass * kWarpSize + lane_index()) * kSectorWords;
      asm volatile("prefetch.global.L1 [%0];" ::"l"(__cvta_generic_to_global(sector)));
    }
  }
}

// Has a bit for each of a lane's elements in a tile of up to 128 columns, which is set if the
// element's row sees its column. One instruction turns several such bits into predicates.
class LaneMask {
 public:
  // The boolean mask's bits for 16 rows of a tile, from its column `first` on. `lane` counts
  // through the work tile, which has a warp of lanes for each 16 rows.
  template <int kColumns>
  FREENORM_DEVICE LaneMask(const MaskSide<kColumns>& side, std::uint32_t bit_set,
                           int lane = threadIdx.x, int first = 0) {
    if (bit_set != kNoBits) {
      const std::uint32_t* words = side.lane_bits(bit_set, lane);
      const std::uint32_t lower = side.kLaneWords == kHalves ? words[1] : words[0] >> 16;
      bits_ = {words[0] >> first / kQuadSize, lower >> first / kQuadSize};
    }
  }

  // `seen(row)` gives the columns for each of a warp's rows.
  template <class Seen>
  FREENORM_DEVICE explicit LaneMask(Seen seen) {
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      const Range columns = seen(fragment_row(half));
      bits_.half[half] = before(columns.end) & ~before(columns.begin);
    }
  }

  FREENORM_DEVICE void operator&=(const LaneMask& other) {
    bits_ = {bits_.half[0] & other.bits_.half[0], bits_.half[1] & other.bits_.half[1]};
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

  PerRow<std::uint32_t> bits_{~0U, ~0U};
};

}  // namespace freenorm::detail
