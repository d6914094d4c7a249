// The properties of the pacing that keep a kernel from hanging or multiplying too much.
#include "gemm/interleave.h"

#include <gtest/gtest.h>

namespace freenorm::detail {
namespace {

constexpr int kMostSteps = 24;  // Those of a gate's backward pass.

void expect_steps_in_order(const StepPacing& pacing, int steps, int last_block) {
  int previous = 1;
  for (int step = 0; step < steps; ++step) {
    EXPECT_GE(pacing.due(step), previous);
    previous = pacing.due(step);
  }
  EXPECT_LE(previous, last_block);
}

TEST(Pacing, StepsRunInOrderWithinTheNextTileAndBeforeItsSkew) {
  for (const TileShape tile : kTileShapes) {
    for (const int blocks : {1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 100, 1 << 25}) {
      for (const Extra extra : {Extra::kNothing, Extra::kResidual, Extra::kMeasuring,
                                Extra::kReloading, Extra::kActivating}) {
        for (int steps = 1; steps <= kMostSteps; ++steps) {
          const Pacing pacing = pacing_for(tile, steps, blocks, extra);
          EXPECT_TRUE(!pacing.skews || can_skew(tile, blocks));
          for (const StepPacing& group : pacing.groups) {
            expect_steps_in_order(group, steps, pacing.skews ? blocks - kSkewBlocks : blocks);
          }
        }
      }
    }
  }
}

TEST(Pacing, DeepTilesStaggerAndSkewTheirWarpgroups) {
  const Pacing pacing = pacing_for({128, 256}, 5, 32, Extra::kNothing);
  EXPECT_LT(pacing.groups[0].due(0), pacing.groups[1].due(0));
  EXPECT_TRUE(pacing.skews);
}

TEST(Pacing, ConsumersWithExtraWorkDoNotSkew) {
  EXPECT_FALSE(pacing_for({128, 256}, 5, 32, Extra::kResidual).skews);
  EXPECT_FALSE(pacing_for({128, 256}, 5, 32, Extra::kMeasuring).skews);
  EXPECT_FALSE(pacing_for({128, 256}, 5, 32, Extra::kReloading).skews);
}

TEST(Pacing, LongStepsStayApartAndEndEarlyInADeepTile) {
  const auto& [first, second] = pacing_for({128, 256}, kMostSteps, 32, Extra::kActivating).groups;
  for (int step = 0; step < kMostSteps; ++step) {
    EXPECT_EQ(second.due(step) - first.due(step), 2);
  }
  EXPECT_LE(second.due(kMostSteps - 1), 28);
}

TEST(Pacing, MeasuringStaggersEvenShallowTiles) {
  const Pacing pacing = pacing_for({128, 256}, 4, 4, Extra::kMeasuring);
  EXPECT_LT(pacing.groups[0].due(0), pacing.groups[1].due(0));
}

TEST(Pacing, ReloadingLeavesABlockForTheLastLoadWhereATileHasOne) {
  for (int blocks = 2; blocks <= 64; ++blocks) {
    for (int steps = 1; steps <= kMostSteps; ++steps) {
      for (const StepPacing& group :
           pacing_for({128, 256}, steps, blocks, Extra::kReloading).groups) {
        expect_steps_in_order(group, steps, blocks - 1);
      }
    }
  }
}

}  // namespace
}  // namespace freenorm::detail
