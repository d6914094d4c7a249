// Gated and plain MLPs on a GPU, forward and backward: fp64 references, poisoned memory, guard
// bands.
#include <gtest/gtest.h>

#include <array>

#include "../support/guarded_mlp.h"

namespace freenorm {
namespace {

struct Tile {
  int rows;
  int columns;
};

constexpr std::array<Tile, 4> kGateTiles{{{128, 256}, {128, 128}, {64, 256}, {64, 128}}};

// With so few SMs, each takes several tiles across and several down.
MlpSetting fused(MlpSetting setting, Tile tile = kGateTiles[0], int cluster_size = 1) {
  const auto request = [&](Path path) {
    return PlanRequest{path, tile.rows, tile.columns, cluster_size, 2};
  };
  setting.up = request(setting.skips_norm ? Path::kUnfused : Path::kLazy);
  setting.down = request(Path::kUnfused);
  setting.backward = request(Path::kOneTile);
  return setting;
}

testing::Message describe(const MlpSetting& setting) {
  const PlanRequest& request = setting.down;
  return testing::Message() << setting.rows << " x " << setting.width << " x " << setting.hidden
                            << (setting.is_gated ? ", gated " : ", plain ")
                            << definition_of(setting.activation).name
                            << (setting.dtype == DType::kFloat16 ? ", fp16" : ", bf16")
                            << (setting.kind == NormKind::kRms ? ", RMSNorm" : ", LayerNorm")
                            << (setting.is_transposed ? ", transposed" : "")
                            << (setting.has_biases ? "" : ", no biases")
                            << (setting.saves_preactivations ? "" : ", keeping nothing")
                            << ", tiles of " << request.tile_rows << " x " << request.tile_columns
                            << " in clusters of " << request.cluster_size;
}

class MlpOnGpu : public OnGpu {
 protected:
  // Stops at the first failure, after which the GPU may be of no more use.
  void check(const MlpSetting& setting) {
    if (!HasFailure()) {
      SCOPED_TRACE(describe(setting));
      GuardedMlp(setting, random_).check();
    }
  }

  void check_gated_and_plain(MlpSetting setting) {
    for (const bool is_gated : {true, false}) {
      setting.is_gated = is_gated;
      check(setting);
    }
  }

  void check_every_activation(MlpSetting setting) {
    for (const Definition& definition : kDefinitions) {
      setting.activation = definition.activation;
      check_gated_and_plain(setting);
    }
    setting.activation = Activation::kNone;
    check(setting);
  }
};

class MlpOnHopper : public MlpOnGpu {
 protected:
  void SetUp() override {
    MlpOnGpu::SetUp();
    if (!IsSkipped() && major_ != 9) {
      GTEST_SKIP() << "needs a Hopper GPU";
    }
  }
};

TEST_F(MlpOnGpu, EveryActivationAgrees) { check_every_activation({.rows = 70, .hidden = 136}); }

TEST_F(MlpOnGpu, AgreesInFp16WithTransposedWeightsAndAnFp32Residual) {
  check_gated_and_plain(
      {.dtype = DType::kFloat16, .residual_dtype = DType::kFloat32, .is_transposed = true});
}

TEST_F(MlpOnGpu, AGateThatSavesNothingHasItsFactorInTheWorkspace) {
  check({.saves_preactivations = false});
  check({.has_biases = false, .skips_norm = true, .saves_preactivations = false});
}

TEST_F(MlpOnGpu, OddWidthsAndMisalignedRowsAgree) {
  check_gated_and_plain({.width = 71, .hidden = 257, .margin = 1});
  check({.width = 71, .hidden = 257, .margin = 1, .saves_preactivations = false});
}

TEST_F(MlpOnGpu, AThreadSumsSeveralRowsForTheBiases) {
  check_gated_and_plain({.rows = 4500, .width = 32, .hidden = 40});
}

// The first linears and the activation's backward pass then have a K of zero.
TEST_F(MlpOnGpu, WithNoWidthTheHiddenLayerIsItsBiasesAndItsGradientsAreZero) {
  check_gated_and_plain({.width = 0});
  check({.width = 0, .saves_preactivations = false});
}

TEST_F(MlpOnGpu, WithNoHiddenLayerTheOutputIsTheBiasAndTheResidual) {
  check_gated_and_plain({.hidden = 0});
  check({.hidden = 0, .has_biases = false});
}

TEST_F(MlpOnGpu, WithNoRowsTheBiasesHaveGradientsOfZero) { check_gated_and_plain({.rows = 0}); }

TEST_F(MlpOnHopper, EveryTileAgreesInBothLayoutsAndBothClusters) {
  for (const Tile tile : kGateTiles) {
    for (const bool is_transposed : {false, true}) {
      for (const int cluster_size : {1, 2}) {
        check_gated_and_plain(fused({.is_transposed = is_transposed}, tile, cluster_size));
      }
    }
  }
}

TEST_F(MlpOnHopper, EveryTileAgreesInFp16) {
  for (const Tile tile : kGateTiles) {
    check_gated_and_plain(fused({.dtype = DType::kFloat16}, tile));
  }
}

TEST_F(MlpOnHopper, EveryActivationAgrees) {
  check_every_activation(fused({.rows = 140, .hidden = 264}));
}

TEST_F(MlpOnHopper, AgreesWithNoBiasesAndWithNothingSaved) {
  for (const bool saves : {false, true}) {
    check_gated_and_plain(
        fused({.kind = NormKind::kRms, .has_biases = false, .saves_preactivations = saves}));
  }
  check(fused({.saves_preactivations = false}, {64, 128}, 2));
}

TEST_F(MlpOnHopper, TheTilesThatCannotGateStillActivateAndAddAResidual) {
  for (const Tile tile : {Tile{128, 192}, Tile{64, 64}, Tile{256, 64}}) {
    const int hidden = tile.rows == 256 ? 56 : 328;  // The tallest tile must span a row.
    MlpSetting setting = fused({.width = 56, .hidden = hidden, .is_gated = false}, tile);
    setting.backward = {.path = Path::kOneTile};
    check(setting);
    setting.residual_dtype = DType::kFloat32;
    setting.saves_preactivations = false;
    check(setting);
  }
}

TEST_F(MlpOnHopper, AResidualSpansSeveralTilesInEitherDtype) {
  for (const Tile tile : kGateTiles) {
    for (const DType dtype : {DType::kBFloat16, DType::kFloat32}) {
      check(fused({.width = 328, .hidden = 72, .residual_dtype = dtype}, tile,
                  dtype == DType::kFloat32 ? 1 : 2));
    }
  }
}

// The weights and the terms are then loaded for good.
TEST_F(MlpOnHopper, ACtaMayKeepItsColumn) {
  for (const int width : {56, 72}) {
    check_gated_and_plain(fused({.rows = 1100, .width = width, .hidden = 120}, {128, 256}, 2));
  }
}

// With no rows to measure, the warpgroups also skew.
TEST_F(MlpOnHopper, LargeKTilesSpreadTheirSteps) {
  for (const bool skips_norm : {false, true}) {
    check_gated_and_plain(fused({.width = 1032, .hidden = 264, .skips_norm = skips_norm}));
  }
}

TEST_F(MlpOnHopper, TheWholeGpuAgreesForOneRowAndForMany) {
  for (const int rows : {1, 1100}) {
    check_gated_and_plain({.rows = rows,
                           .up = {.path = Path::kLazy},
                           .down = {.path = Path::kUnfused, .tile_rows = 64},
                           .backward = {.path = Path::kOneTile}});
  }
}

TEST_F(MlpOnHopper, AReplayDoesNotAddToTheSumsThatItFinds) {
  check_gated_and_plain(fused({.backward_launch = Launch::kInGraph}));
}

// Every 16 rows leave a part. Over 2048 parts are first added in bands, of which the last is short.
TEST_F(MlpOnHopper, TheBiasesGradientsAddManyPartsInTwoPasses) {
  check_gated_and_plain(fused({.rows = 35001, .width = 24, .hidden = 40}, {128, 128}));
}

TEST_F(MlpOnHopper, TheDecodeKernelGatesAndAddsTheResidual) {
  for (const bool saves : {false, true}) {
    for (const NormKind kind : {NormKind::kRms, NormKind::kLayer}) {
      check({.rows = 37,
             .kind = kind,
             .saves_preactivations = saves,
             .up = {Path::kDecode},
             .down = {Path::kDecode}});
    }
  }
}

TEST_F(MlpOnHopper, EveryPathTakesFoldedGatedWeights) {
  for (const PlanRequest& request :
       {PlanRequest{Path::kLazy}, PlanRequest{Path::kDecode}, PlanRequest{Path::kUnfused},
        PlanRequest{Path::kUnfused, 64}}) {
    SCOPED_TRACE(testing::Message() << "path " << static_cast<int>(request.path)
                                    << " with tiles of " << request.tile_rows << " rows");
    // On the unfused path, a folded LayerNorm always takes cuBLASLt.
    const NormKind kind = request.tile_rows > 0 ? NormKind::kRms : NormKind::kLayer;
    check({.rows = 37, .kind = kind, .is_folded = true, .up = request});
    check({.rows = 37,
           .dtype = DType::kFloat16,
           .kind = kind,
           .is_transposed = true,
           .is_folded = true,
           .saves_preactivations = false,
           .up = request});
  }
}

}  // namespace
}  // namespace freenorm
