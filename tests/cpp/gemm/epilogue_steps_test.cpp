// The steps of an MLP's epilogues. A step past their count could be due after its tile has ended.
#include <gtest/gtest.h>

#include <vector>

#include "gemm/epilogues/activation_backward_params.h"
#include "gemm/epilogues/pre_norm_params.h"
#include "gemm/epilogues/residual_params.h"

namespace freenorm::detail {
namespace {

int activated_steps(TileShape tile, bool is_gated) {
  PreNormParams params{};
  params.activation.is_active = 1;
  params.activation.is_gated = is_gated;
  return params.steps(tile);
}

int backward_steps(TileShape tile, bool is_gated) {
  ActivationBackwardParams params{};
  params.is_gated = is_gated;
  return params.steps(tile);
}

void expect_paced(TileShape tile, int steps, Extra extra) {
  ASSERT_GT(steps, 0);
  for (int blocks = 1; blocks <= 80; ++blocks) {
    const Pacing pacing = pacing_for(tile, steps, blocks, extra);
    for (const StepPacing& group : pacing.groups) {
      ASSERT_GE(group.due(0), 1) << blocks;
      ASSERT_GE(group.spacing, 0) << blocks;
      ASSERT_LE(group.due(steps - 1), pacing.skews ? blocks - kSkewBlocks : blocks) << blocks;
    }
  }
}

TEST(Steps, APlainOutputTakesOneForEachPanel) {
  for (const TileShape tile : kTileShapes) {
    EXPECT_EQ(PreNormParams{}.steps(tile), tile.panels());
    EXPECT_EQ(ResidualParams::steps(tile), tile.panels());
  }
}

TEST(Steps, AnActivatedPanelTakesTwo) { EXPECT_EQ(activated_steps({128, 192}, false), 6); }

TEST(Steps, AGateHasHalfAsManyPanelsAndTakesThreeForEach) {
  EXPECT_EQ(activated_steps({128, 256}, true), 6);
  EXPECT_EQ(activated_steps({64, 128}, true), 3);
}

TEST(Steps, AllAreDueWithinTheNextTileAndBeforeItsSkew) {
  for (const TileShape tile : kTileShapes) {
    std::vector counts{activated_steps(tile, false)};
    if (can_gate(tile)) {
      counts.push_back(activated_steps(tile, true));
      expect_paced(tile, backward_steps(tile, false), Extra::kActivating);
      expect_paced(tile, backward_steps(tile, true), Extra::kActivating);
    }
    for (const int steps : counts) {
      expect_paced(tile, steps, Extra::kMeasuring);
      expect_paced(tile, steps, Extra::kNothing);
    }
    expect_paced(tile, ResidualParams::steps(tile), Extra::kResidual);
  }
}

}  // namespace
}  // namespace freenorm::detail
