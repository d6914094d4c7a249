// Applies both masks, and the start of the other side, to 16 rows of a step.
#pragma once

#include "attention/masks/lane_mask.cuh"
#include "attention/portable/step_walk.h"

namespace freenorm::detail {

// Called by a whole warp. Sets the elements of the tiles to `fill` where the row does not see the
// column. The first row is at position `first`, and the other side has `columns`.
template <int kWidth, int kTileColumns, class... Tiles>
FREENORM_DEVICE void mask_step(const MaskSide<kTileColumns>& side, const WindowMask& window,
                               int first, int columns, const Step& step, float fill,
                               Tiles&... tiles) {
  const int first_column = -columns - step.position;
  if (step.bit_set != kNoBits || first_column > 0 ||
      window.cuts({first, first + kWarpRows}, {step.position, step.position + kWidth})) {
    const int lane = (first & (kWorkTileRows - 1)) / kWarpRows * kWarpSize + lane_index();
    LaneMask seen(side, step.bit_set, lane, step.position & (kTileColumns - 1));
    seen &= LaneMask([&](int row) {
      const Range range = window.columns_seen(first + row, step.position);
      return Range{max(range.begin, first_column), range.end};
    });
    (seen.hide(tiles, fill), ...);
  }
}

}  // namespace freenorm::detail
