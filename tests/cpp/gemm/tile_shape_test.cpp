// The lists of tiles agree with the rules by which the planners pick from them.
#include "gemm/tile_shape.h"

#include <gtest/gtest.h>

#include <algorithm>

namespace freenorm::detail {
namespace {

// A kernel is looked up by its tile, and one that is not listed would get the last instance.
TEST(TileShape, TheGateTilesAreExactlyThoseThatCanGate) {
  for (const TileShape tile : kTileShapes) {
    EXPECT_EQ(std::ranges::count(kGateTileShapes, tile), can_gate(tile) ? 1 : 0)
        << tile.rows << " x " << tile.columns;
  }
  EXPECT_EQ(std::ranges::count_if(kTileShapes, can_gate), std::ssize(kGateTileShapes));
}

TEST(TileShape, AGateTileHasWholeBoxesInEachHalfAndRoomForTwoPanels) {
  for (const TileShape tile : kGateTileShapes) {
    EXPECT_EQ(tile.columns / 2 % kPanelColumns, 0);
    EXPECT_LT(tile.stages() * tile.stage_bytes() + 2 * tile.consumer_warps() * kPanelBytes,
              kMaxSharedBytes);
  }
}

}  // namespace
}  // namespace freenorm::detail
