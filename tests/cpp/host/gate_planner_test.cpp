// The planner of norm_linear with a gate, on real and imagined GPUs.
#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <vector>

#include "../support/log_uniform.h"
#include "../support/queue_bytes.h"
#include "host/norm_linear/planner.h"
#include "host/runtime/errors.h"
#include "imagined_devices.h"

namespace freenorm::detail {
namespace {

NormLinearProblem gated(std::int64_t m, std::int64_t k, std::int64_t n) {
  return {.m = m, .k = k, .widths = {n, n}, .only_scales = true, .is_gated = true};
}

std::vector<NormLinearProblem> random_problems() {
  std::mt19937 random(0);
  const auto coin = [&] { return std::bernoulli_distribution()(random); };
  std::vector problems{gated(1, 8, 8), gated(kMaxExtent, 8, 8), gated(1, 8, kMaxExtent / 2)};
  for (int i = 0; i < 100; ++i) {
    const std::int64_t m = log_uniform(coin() ? 7 : 24, random);
    const std::int64_t k = 8 * log_uniform(11, random);
    NormLinearProblem problem = gated(m, k, 8 * log_uniform(13, random));
    problem.weights_transposed = coin();
    problem.skips_norm = i % 4 == 0;
    problem.needs_fold = !problem.skips_norm && coin();
    problem.second_pass = coin() ? SecondPass::kNone : SecondPass::kFromFp32;
    problem.saves_preactivations = coin();
    problems.push_back(problem);
  }
  return problems;
}

bool is_gate_tile(TileShape tile) {
  return tile.is_ping_pong || std::ranges::count(kGateTileShapes, tile) == 1;
}

bool gates_in_the_gemm(const Plan& plan) { return plan.ctas > 0 && plan.path != Path::kDecode; }

// What the launch takes from the workspace.
std::size_t bytes_taken(const NormLinearProblem& problem, const NormLinearChoice& choice) {
  std::size_t bytes = 0;
  if (const auto* config = std::get_if<NormThenGemmConfig>(&choice.config)) {
    bytes += config->normalized_bytes + config->product_bytes + config->factor_bytes +
             config->scratch_bytes + queue_bytes(config->gemm);
  } else if (const auto* lazy = std::get_if<GemmConfig>(&choice.config)) {
    const std::int64_t n = problem.widths.front();
    bytes += queue_bytes(*lazy);
    bytes +=
        problem.needs_fold ? 2 * (folded_weight_bytes(n, problem.k) + folded_terms_bytes(n)) : 0;
  }
  return bytes;
}

TEST(GatePlanner, EveryCandidateHasAGateTileWithHalfOfItsColumnsForEachLinear) {
  for (const DeviceFacts& device : kHoppers) {
    for (const NormLinearProblem& problem : random_problems()) {
      const std::vector<GemmConfig> candidates = lazy_candidates(problem.m, problem, device);
      ASSERT_FALSE(candidates.empty());
      for (const auto& [tile, schedule] : candidates) {
        ASSERT_TRUE(is_gate_tile(tile));
        ASSERT_EQ(schedule.column_tiles,
                  ceil_div<std::int64_t>(problem.widths.front(), tile.columns / 2));
        ASSERT_LE(schedule.ctas() / schedule.cluster_size,
                  device.resident_clusters[schedule.cluster_size]);
      }
    }
  }
}

TEST(GatePlanner, EveryPathGetsTheWorkspaceThatItTakes) {
  for (const NormLinearProblem& problem : random_problems()) {
    std::vector<PlanRequest> requests{{}, {.sm_count = 1}, {Path::kUnfused}, {Path::kUnfused, 64}};
    if (!problem.skips_norm) {
      requests.push_back({.path = Path::kLazy, .sm_count = 9});
      requests.push_back({problem.m <= DecodeShape::kMaxRows ? Path::kDecode : Path::kFused});
    }
    for (const PlanRequest& request : requests) {
      const NormLinearChoice choice = choose(problem, kH200, request);
      const Plan& plan = choice.plan;
      ASSERT_EQ(plan.workspace_bytes, bytes_taken(problem, choice)) << plan.kernel();
      ASSERT_TRUE(!gates_in_the_gemm(plan) ||
                  is_gate_tile({plan.tile_rows, plan.tile_columns, plan.is_ping_pong}));
    }
  }
}

TEST(GatePlanner, TheFactorNeedsAlignedRowsUnlessTheCallerSavesIt) {
  const auto factor_bytes = [](const NormLinearProblem& problem) {
    return std::get<NormThenGemmConfig>(choose(problem, kA100, {}).config).factor_bytes;
  };
  NormLinearProblem problem = gated(1024, 64, 4097);
  EXPECT_EQ(factor_bytes(problem), 1024 * 4104 * 2);
  EXPECT_EQ(factor_bytes(gated(1, 8, 8)), Workspace::kAlignment);
  problem.saves_preactivations = true;
  EXPECT_EQ(factor_bytes(problem), 0);
  EXPECT_EQ(factor_bytes({.m = 5, .k = 8, .widths = {8, 8}}), 0);
}

TEST(GatePlanner, TheDecodeKernelGivesEachLinearWholeStripsOrBoxes) {
  for (const bool is_transposed : {false, true}) {
    NormLinearProblem problem = gated(16, 4096, 14336);
    problem.weights_transposed = is_transposed;
    const std::vector<DecodeShape> candidates = decode_candidates(problem, kH200);
    ASSERT_FALSE(candidates.empty());
    for (const DecodeShape& shape : candidates) {
      ASSERT_EQ(shape.columns / 2 % (is_transposed ? kBoxColumns : DecodeShape::kColumnMultiple),
                0);
    }
    const Plan plan = choose(problem, kH200, {Path::kDecode}).plan;
    EXPECT_EQ(plan.ctas, ceil_div(14336, plan.tile_columns / 2) * plan.cluster_size);
    EXPECT_EQ(plan.workspace_bytes, 0);
  }
}

TEST(GatePlanner, TheFactorTakesOnlyARowBatchOfTheRows) {
  const Plan plan = choose(gated(1 << 20, 64, 16384), kA100, {}).plan;
  EXPECT_LE(plan.workspace_bytes, std::size_t{288} << 20);
}

TEST(GatePlanner, OtherGpusAndAwkwardWeightsGetCublas) {
  for (NormLinearProblem problem : random_problems()) {
    const NormLinearChoice on_ampere = choose(problem, kA100, {});
    problem.unsupported_reason = "an awkward weight";
    for (const NormLinearChoice& choice : {on_ampere, choose(problem, kH200, {})}) {
      ASSERT_FALSE(gates_in_the_gemm(choice.plan));
      ASSERT_FALSE(choice.plan.fused());
      ASSERT_EQ(choice.plan.workspace_bytes, bytes_taken(problem, choice));
    }
  }
}

TEST(GatePlanner, AnEmptyCallNeedsNoWorkspace) {
  EXPECT_EQ(choose(gated(0, 512, 512), kH200, {}).plan.workspace_bytes, 0);
  const NormLinearProblem no_columns{.m = 5, .k = 512, .is_gated = true};
  EXPECT_EQ(choose(no_columns, kH200, {}).plan.workspace_bytes, 0);
}

TEST(GatePlanner, RefusesTilesThatCannotGate) {
  for (const TileShape tile : kTileShapes) {
    for (const Path path : {Path::kLazy, Path::kUnfused}) {
      const Status status =
          status_of([&] { choose(gated(4096, 512, 64), kH200, {path, tile.rows, tile.columns}); });
      EXPECT_EQ(status.code, can_gate(tile) ? StatusCode::kOk : StatusCode::kUnsupported)
          << tile.rows << " x " << tile.columns;
    }
  }
}

}  // namespace
}  // namespace freenorm::detail
