// The epilogues' steps. A step past their count could be due after its tile has ended.
#include <gtest/gtest.h>

#include <vector>

#include "gemm/epilogues/activation_backward_params.h"
#include "gemm/epilogues/block_params.h"
#include "gemm/epilogues/pre_norm_params.h"
#include "gemm/epilogues/residual_params.h"
#include "gemm/epilogues/transform_heads_params.h"

namespace freenorm::detail {
namespace {

int activated_steps(TileShape tile, bool is_gated) {
  PreNormParams params{};
  params.activation.is_active = 1;
  params.activation.is_gated = is_gated;
  return params.activation.epilogue_steps(tile);
}

int backward_steps(TileShape tile, bool is_gated) {
  ActivationBackwardParams params{};
  params.is_gated = is_gated;
  return params.epilogue_steps(tile);
}

void expect_interleaved(TileShape tile, int epilogue_steps, Extra extra) {
  ASSERT_GT(epilogue_steps, 0);
  for (int k_blocks = 1; k_blocks <= 80; ++k_blocks) {
    const Interleave interleave = interleave_for(tile, epilogue_steps, k_blocks, extra);
    for (const WarpGroupInterleave& warpgroup : interleave.warpgroups) {
      ASSERT_GE(warpgroup.due(0), 1) << k_blocks;
      ASSERT_GE(warpgroup.spacing, 0) << k_blocks;
      ASSERT_LE(warpgroup.due(epilogue_steps - 1),
                interleave.skews ? k_blocks - kSkewKBlocks : k_blocks)
          << k_blocks;
    }
  }
}

TEST(EpilogueSteps, APlainOutputTakesOneForEachPanel) {
  for (const TileShape tile : kTileShapes) {
    EXPECT_EQ(PreNormParams{}.activation.epilogue_steps(tile), tile.panels());
    EXPECT_EQ(ResidualParams::epilogue_steps(tile), tile.panels());
  }
}

TEST(EpilogueSteps, AnActivatedPanelTakesTwo) { EXPECT_EQ(activated_steps({128, 192}, false), 6); }

TEST(EpilogueSteps, AGateHasHalfAsManyPanelsAndTakesThreeForEach) {
  EXPECT_EQ(activated_steps({128, 256}, true), 6);
  EXPECT_EQ(activated_steps({64, 128}, true), 3);
}

TEST(EpilogueSteps, AllAreDueWithinTheNextTileAndBeforeItsSkew) {
  for (const TileShape tile : kTileShapes) {
    std::vector counts{activated_steps(tile, false)};
    if (can_gate(tile)) {
      counts.push_back(activated_steps(tile, true));
      expect_interleaved(tile, backward_steps(tile, false), Extra::kActivating);
      expect_interleaved(tile, backward_steps(tile, true), Extra::kActivating);
    }
    for (const int epilogue_steps : counts) {
      expect_interleaved(tile, epilogue_steps, Extra::kMeasuring);
      expect_interleaved(tile, epilogue_steps, Extra::kNothing);
    }
    expect_interleaved(tile, ResidualParams::epilogue_steps(tile), Extra::kResidual);
  }
}

TEST(EpilogueSteps, SoAreThoseOfABlockAndOfHeads) {
  for (const bool saves : {false, true}) {
    BlockParams block{};
    block.stores_output = true;
    block.stores_normalized = saves;
    for (const TileShape tile : kBlockTileShapes) {
      expect_interleaved(tile, block.epilogue_steps(tile), Extra::kResidual);
    }
    TransformHeadsParams heads{};
    heads.saves = saves;
    for (const TileShape tile : kHeadTileShapes) {
      expect_interleaved(tile, heads.epilogue_steps(tile), Extra::kNothing);
    }
  }
}

}  // namespace
}  // namespace freenorm::detail
