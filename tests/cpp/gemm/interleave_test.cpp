// The properties of the interleave that keep a kernel from hanging or multiplying too much.
#include "gemm/interleave.h"

#include <gtest/gtest.h>

namespace freenorm::detail {
namespace {

constexpr int kMostSteps = 24;  // The steps of a gate's backward pass.

void expect_steps_in_order(const WarpGroupInterleave& interleave, int epilogue_steps,
                           int last_k_block) {
  int previous = 1;
  for (int epilogue_step = 0; epilogue_step < epilogue_steps; ++epilogue_step) {
    EXPECT_GE(interleave.due(epilogue_step), previous);
    previous = interleave.due(epilogue_step);
  }
  EXPECT_LE(previous, last_k_block);
}

TEST(Interleave, StepsRunInOrderWithinTheNextTileAndBeforeItsSkew) {
  for (const TileShape tile : kTileShapes) {
    for (const int k_blocks : {1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 100, 1 << 25}) {
      for (const Extra extra : {Extra::kNothing, Extra::kResidual, Extra::kMeasuring,
                                Extra::kReloading, Extra::kActivating}) {
        for (int epilogue_steps = 1; epilogue_steps <= kMostSteps; ++epilogue_steps) {
          const Interleave interleave = interleave_for(tile, epilogue_steps, k_blocks, extra);
          EXPECT_TRUE(!interleave.skews || can_skew(tile, k_blocks));
          for (const WarpGroupInterleave& warpgroup : interleave.warpgroups) {
            expect_steps_in_order(warpgroup, epilogue_steps,
                                  interleave.skews ? k_blocks - kSkewKBlocks : k_blocks);
          }
        }
      }
    }
  }
}

TEST(Interleave, LargeKTilesStaggerAndSkewTheirWarpgroups) {
  const Interleave interleave = interleave_for({128, 256}, 5, 32, Extra::kNothing);
  EXPECT_LT(interleave.warpgroups[0].due(0), interleave.warpgroups[1].due(0));
  EXPECT_TRUE(interleave.skews);
}

TEST(Interleave, ConsumersWithExtraWorkDoNotSkew) {
  EXPECT_FALSE(interleave_for({128, 256}, 5, 32, Extra::kResidual).skews);
  EXPECT_FALSE(interleave_for({128, 256}, 5, 32, Extra::kMeasuring).skews);
  EXPECT_FALSE(interleave_for({128, 256}, 5, 32, Extra::kReloading).skews);
}

TEST(Interleave, LongStepsStayApartAndEndEarlyInALargeKTile) {
  const auto& [first, second] =
      interleave_for({128, 256}, kMostSteps, 32, Extra::kActivating).warpgroups;
  for (int epilogue_step = 0; epilogue_step < kMostSteps; ++epilogue_step) {
    EXPECT_EQ(second.due(epilogue_step) - first.due(epilogue_step), 2);
  }
  EXPECT_LE(second.due(kMostSteps - 1), 28);
}

TEST(Interleave, MeasuringStaggersEvenSmallKTiles) {
  const Interleave interleave = interleave_for({128, 256}, 4, 4, Extra::kMeasuring);
  EXPECT_LT(interleave.warpgroups[0].due(0), interleave.warpgroups[1].due(0));
}

TEST(Interleave, ReloadingLeavesAKBlockForTheLastLoadWhereATileHasOne) {
  for (int k_blocks = 2; k_blocks <= 64; ++k_blocks) {
    for (int epilogue_steps = 1; epilogue_steps <= kMostSteps; ++epilogue_steps) {
      for (const WarpGroupInterleave& warpgroup :
           interleave_for({128, 256}, epilogue_steps, k_blocks, Extra::kReloading).warpgroups) {
        expect_steps_in_order(warpgroup, epilogue_steps, k_blocks - 1);
      }
    }
  }
}

}  // namespace
}  // namespace freenorm::detail
