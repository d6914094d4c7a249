// The planner, on real and imagined GPUs.
#include <gtest/gtest.h>

#include <algorithm>
#include <random>

#include "../support/log_uniform.h"
#include "../support/queue_bytes.h"
#include "host/linear_norm/cost.h"
#include "host/linear_norm/planner.h"
#include "host/runtime/errors.h"
#include "imagined_devices.h"
#include "norm/row_gradient.h"
#include "streaming/streaming_grid.h"

namespace freenorm::detail {
namespace {

Plan plan(std::int64_t m, std::int64_t k, std::int64_t n, const PlanRequest& request = {},
          const DeviceFacts& device = kH200) {
  return choose({m, k, n}, device, request).plan;
}

std::vector<LinearNormProblem> random_problems() {
  std::mt19937 random(0);
  std::vector<LinearNormProblem> problems{{kMaxExtent, 8, 8}, {1, kMaxExtent, 16384}};
  for (int i = 0; i < 2000; ++i) {
    problems.push_back(
        {log_uniform(26, random), 8 * log_uniform(12, random), 8 * log_uniform(11, random)});
  }
  return problems;
}

enum class Gain : bool { kAbsent, kPresent };

LinearNormProblem backward(LinearNormProblem problem, Gain gain = Gain::kPresent) {
  problem.addend_bytes = 2;  // The normalized rows.
  problem.is_backward = true;
  problem.has_gain = gain == Gain::kPresent;
  return problem;
}

void expect_runnable(const LinearNormFusedConfig& config, const LinearNormProblem& problem,
                     const DeviceFacts& device) {
  const TileSchedule& schedule = config.schedule;
  EXPECT_GE(std::int64_t{schedule.row_tiles} * config.tile.rows, problem.m);
  EXPECT_GE(schedule.column_tiles * config.tile.columns, problem.n);
  EXPECT_LT((schedule.column_tiles - 1) * config.tile.columns, problem.n);
  EXPECT_EQ(schedule.wave_height % schedule.stack_height(), 0);
  EXPECT_LE(schedule.ctas() / schedule.cluster_size,
            device.resident_clusters[schedule.cluster_size]);
  EXPECT_EQ(config.transport == Transport::kNone, schedule.column_tiles == 1);
  EXPECT_EQ(config.transport == Transport::kCluster,
            schedule.cluster_axis == ClusterAxis::kColumns);
  EXPECT_TRUE(schedule.shares_rows);
  EXPECT_TRUE(config.transport != Transport::kGlobal || schedule.group_size() <= device.most_peers);
}

TEST(Planner, FusesWideRowsOnlyIfTheirWavesFillTheGpu) {
  for (const auto& [width, fuses] : {std::pair{8192, true}, std::pair{7168, false}}) {
    const LinearNormProblem problem{
        .m = 8192, .k = width, .n = width, .stream_bytes = 4, .product = UnfusedProduct::kInResult};
    EXPECT_EQ(choose(problem, kH200, {}).plan.fused(), fuses) << width;
  }
}

// Beside a neighbour, pairs leave more SMs idle.
TEST(Planner, ALongCallTakesPairsOnlyWhereLoneCtasAreSlower) {
  const auto cluster_size = [](std::int64_t k, bool weight_transposed) {
    const LinearNormProblem problem{
        .m = 16384, .k = k, .n = 4096, .weight_transposed = weight_transposed};
    return choose(problem, kH200, {.path = Path::kFused}).plan.cluster_size;
  };
  EXPECT_EQ(cluster_size(4096, false), 1);
  EXPECT_EQ(cluster_size(4096, true), 2);
  EXPECT_EQ(cluster_size(4104, false), 2);  // These rows straddle the lines of L2.
}

TEST(Planner, EveryCandidateCoversTheProblemAndIsResidentAtOnce) {
  for (const DeviceFacts& device : kHoppers) {
    for (const LinearNormProblem& problem : random_problems()) {
      for (const LinearNormFusedConfig& config : fused_candidates(problem, device)) {
        expect_runnable(config, problem, device);
      }
    }
  }
}

TEST(Planner, CanFuseAnyRowOfUpTo33TilesInAFixedWorkspace) {
  for (const LinearNormProblem& problem : random_problems()) {
    const PlanRequest request{.path = Path::kFused};
    if (problem.n > std::int64_t{33} * 256) {
      ASSERT_THROW(choose(problem, kH200, request), Error);
      continue;
    }
    const Plan fused = choose(problem, kH200, request).plan;
    ASSERT_TRUE(fused.fused());
    ASSERT_LE(fused.workspace_bytes, std::size_t{132} * 4096 + most_queue_bytes(kH200));
  }
}

TEST(Planner, APeerGroupOfSeveralClustersHasAtMostAQuarterOfTheSms) {
  const auto can_run = [](std::int64_t tiles, int cluster_size, const DeviceFacts& device) {
    const PlanRequest request{Path::kGlobal, 128, 256, cluster_size};
    return status_of([&] { plan(4096, 512, tiles * 256, request, device); }).ok();
  };
  for (const DeviceFacts& device : {kH200, kGreen64, kGreen16}) {
    for (const int cluster_size : {1, 2}) {
      const int most = device.sm_count / 4 / cluster_size;
      EXPECT_TRUE(can_run(most, cluster_size, device));
      EXPECT_FALSE(can_run(most + 1, cluster_size, device));
    }
  }
  // A request for a smaller grid leaves the other SMs free to complete a group.
  EXPECT_EQ(plan(4096, 512, 2048, {Path::kGlobal, 128, 256, 1, 8}).ctas, 8);
  // A cluster starts as a whole, so it may have more.
  EXPECT_EQ(plan(4096, 512, 2048, {.path = Path::kFused}, kGreen16).cluster_size, 8);
}

TEST(Planner, TakesAClusterOfMoreThanEightCtasOnlyOnRequest) {
  for (const LinearNormProblem& problem : random_problems()) {
    ASSERT_LE(choose(problem, kH200, {}).plan.cluster_size, 8);
    if (problem.n <= std::int64_t{33} * 256) {
      ASSERT_LE(choose(problem, kH200, {.path = Path::kFused}).plan.cluster_size, 8);
    }
  }
  EXPECT_EQ(plan(512, 256, 4096, {.path = Path::kCluster}).cluster_size, 16);
  EXPECT_EQ(plan(512, 256, 4096, {.path = Path::kFused, .cluster_size = 16}).path, Path::kCluster);
}

TEST(Planner, AUnitHasSeveralTilesOnlyWhereKIsSmall) {
  const auto unit_tiles = [](std::int64_t k) {
    const LinearNormChoice choice = choose({262144, k, 256}, kH200, {Path::kOneTile, 128, 256});
    return choice.fused.value_or(LinearNormFusedConfig{}).schedule.unit_tiles;
  };
  EXPECT_GT(unit_tiles(64), 1);
  EXPECT_EQ(unit_tiles(1024), 1);
  EXPECT_EQ(unit_tiles(kMaxExtent), 1);
}

TEST(Planner, ChoosesTheTransportByTheWidthOfARow) {
  EXPECT_EQ(plan(262144, 256, 256).path, Path::kOneTile);
  EXPECT_EQ(plan(512, 256, 1024).path, Path::kCluster);
  EXPECT_EQ(plan(262144, 2048, 2048).path, Path::kGlobal);
}

TEST(Planner, FitsTheTileToTheShape) {
  EXPECT_EQ(plan(262144, 64, 64).tile_columns, 64);
  EXPECT_EQ(plan(32768, 1152, 1152).tile_columns, 192);
  EXPECT_EQ(plan(16384, 4096, 4096).tile_columns, 256);
  EXPECT_EQ(plan(64, 256, 1024, {.path = Path::kFused}).tile_rows, 64);
}

TEST(Planner, FusesTheDownProjectionsOfLargeModels) {
  EXPECT_TRUE(plan(16384, 11008, 4096).fused());
  EXPECT_TRUE(plan(8192, 14336, 4096).fused());
}

TEST(Planner, FusesATinyCall) { EXPECT_TRUE(plan(128, 256, 128).fused()); }

TEST(Planner, FusesANarrowWeightUnlessItsKIsLarge) {
  EXPECT_FALSE(plan(9959, 6552, 64).fused());
  EXPECT_TRUE(plan(3094, 752, 72).fused());
  EXPECT_TRUE(plan(262144, 64, 64).fused());
}

TEST(Planner, LeavesToCublasAWeightThatEveryWaveWouldReadFromDram) {
  const LinearNormProblem problem{
      .m = 4346, .k = 2112, .n = 13056, .addend_bytes = 2, .is_backward = true};
  EXPECT_FALSE(choose(problem, kH200, {}).plan.fused());
}

TEST(Planner, LeavesAFewLargeKTilesToCublas) { EXPECT_FALSE(plan(16, 65536, 256).fused()); }

TEST(Planner, CostsAWeightByTheRowsThatItHasInMemory) {
  const auto transposed_over_plain = [](std::int64_t k, std::int64_t n) {
    LinearNormProblem problem{4096, k, n};
    const LinearNormFusedConfig config = fused_candidates(problem, kH200).front();
    const double plain = time_of(problem, config, {kH200});
    problem.weight_transposed = true;
    return time_of(problem, config, {kH200}) / plain;
  };
  EXPECT_EQ(transposed_over_plain(1024, 256), 1);
  EXPECT_GT(transposed_over_plain(1024, 248), 1);
  EXPECT_LT(transposed_over_plain(1016, 256), 1);
}

TEST(Planner, SaysWhyItCannotFuse) {
  EXPECT_STREQ(plan(4096, 512, 512, {}, kA100).reason, "the fused kernels need a Hopper GPU");
  EXPECT_STREQ(plan(4096, 512, 65536).reason, "a row needs more than a quarter of the SMs");
}

TEST(Planner, KeepsToTheRequest) {
  const Plan forced = plan(4096, 512, 512, {Path::kGlobal, 64, 128, 2, 9});
  EXPECT_EQ(forced.kernel(),
            "GEMM with a post-norm epilogue: 64x128 tiles, 8 CTAs in clusters of 2, rows reduced "
            "through global memory");
  EXPECT_FALSE(plan(4096, 512, 512, {.path = Path::kUnfused}).fused());
  EXPECT_THROW(plan(4096, 512, 512, {.path = Path::kOneTile}), Error);
  EXPECT_THROW(plan(4096, 512, 512, {.sm_count = -1}), Error);
}

TEST(Planner, BoundsTheUnfusedWorkspace) {
  for (const LinearNormProblem& problem : random_problems()) {
    const LinearNormUnfusedConfig config = unfused_config(problem);
    ASSERT_GE(config.product_bytes, config.row_batch_size * problem.n * 4);
    ASSERT_LE(config.product_bytes + config.scratch_bytes, 288 << 20);
    ASSERT_LE(config.row_batch_size, problem.m);
  }
  EXPECT_EQ(plan(0, 512, 512).workspace_bytes, 0);
}

TEST(Planner, AProductThatLiesInTheResultNeedsNoTemporaryAndNoRowBatches) {
  const auto config_of = [](DType dtype, DType result, std::optional<Vector> bias = {}) {
    constexpr std::int64_t kRows = 1 << 20;
    return unfused_config(
        problem_of(LinearNormArguments{.x = ConstMatrix{nullptr, dtype, kRows, 64},
                                       .weight = ConstMatrix{nullptr, dtype, 512, 64},
                                       .bias = bias,
                                       .output = {nullptr, result, kRows, 512}}));
  };
  const auto element_bytes = [&](auto... arguments) {
    const LinearNormUnfusedConfig config = config_of(arguments...);
    return config.product_bytes / config.row_batch_size / 512;
  };
  using enum DType;
  EXPECT_EQ(config_of(kBFloat16, kBFloat16).row_batch_size, 1 << 20);
  EXPECT_EQ(config_of(kBFloat16, kBFloat16).scratch_bytes, 1 << 20);
  EXPECT_EQ(element_bytes(kBFloat16, kBFloat16, Vector{nullptr, kBFloat16, 512}), 0);
  EXPECT_EQ(element_bytes(kBFloat16, kFloat32), 2);
  EXPECT_EQ(element_bytes(kBFloat16, kBFloat16, Vector{nullptr, kFloat32, 512}), 4);
  EXPECT_EQ(element_bytes(kFloat16, kFloat16), 4);
}

TEST(BackwardPlanner, AGainKeepsTheLargestTileOutOfClustersThatShareRows) {
  const auto is_crowded = [](const LinearNormFusedConfig& config) {
    return config.transport == Transport::kCluster && config.tile == TileShape{128, 256};
  };
  for (const LinearNormProblem& problem : random_problems()) {
    const std::vector<LinearNormFusedConfig> candidates =
        fused_candidates(backward(problem), kH200);
    ASSERT_TRUE(std::ranges::none_of(candidates, is_crowded));
    for (const LinearNormFusedConfig& config : candidates) {
      expect_runnable(config, problem, kH200);
    }
  }
  const LinearNormProblem problem{4096, 512, 1024};
  const PlanRequest crowded{Path::kCluster, 128, 256};
  EXPECT_TRUE(choose(backward(problem, Gain::kAbsent), kH200, crowded).plan.fused());
  EXPECT_THROW(choose(backward(problem), kH200, crowded), Error);
}

TEST(BackwardPlanner, CanFuseWhateverTheForwardPassCan) {
  for (const DeviceFacts& device : {kH200, kPartition, kNoClusters}) {
    for (const LinearNormProblem& problem : random_problems()) {
      ASSERT_EQ(fused_candidates(backward(problem), device).empty(),
                fused_candidates(problem, device).empty());
    }
  }
}

TEST(BackwardPlanner, FusesManyRowsOfTheUsualWidths) {
  std::vector<LinearNormProblem> problems;
  for (const std::int64_t narrow : {64, 128, 256}) {
    problems.push_back({262144, narrow, narrow});
  }
  for (const std::int64_t k : {512, 1024, 2048}) {
    for (const std::int64_t n : {512, 1024, 2048}) {
      problems.push_back({262144, k, n});
    }
  }
  for (const LinearNormProblem& problem : problems) {
    for (const Gain gain : {Gain::kAbsent, Gain::kPresent}) {
      EXPECT_TRUE(choose(backward(problem, gain), kH200, {}).plan.fused())
          << problem.k << " x " << problem.n;
    }
  }
}

TEST(BackwardPlanner, NamesItsKernels) {
  const LinearNormProblem problem = backward({4096, 512, 512});
  EXPECT_EQ(choose(problem, kH200, {Path::kCluster, 64, 128, 4, 8}).plan.kernel(),
            "GEMM with a norm-backward epilogue: 64x128 tiles, 8 CTAs in clusters of 4, rows "
            "reduced through distributed shared memory");
  EXPECT_EQ(choose(problem, kA100, {}).plan.kernel(), "cuBLASLt, then the streaming backward pass");
}

TEST(BackwardPlanner, TheUnfusedWorkspaceHoldsTheSegmentSumsOfARowBatchHoweverItIsAligned) {
  for (const LinearNormProblem& problem : random_problems()) {
    const LinearNormUnfusedConfig config = unfused_config(backward(problem));
    for (const Access access : {Access::kElements, Access::kChunks}) {
      const int segments =
          StreamingGrid::of(config.row_batch_size, problem.n, access, 132).segments;
      ASSERT_GE(config.segment_sums_bytes,
                segments > 1 ? config.row_batch_size * segments * sizeof(SegmentSums) : 0);
    }
    ASSERT_EQ((config.product_bytes + config.scratch_bytes) % Workspace::kAlignment, 0);
    const std::size_t bytes = choose(backward(problem), kA100, {}).plan.workspace_bytes;
    ASSERT_EQ(bytes, config.product_bytes + config.scratch_bytes + config.segment_sums_bytes +
                         config.queues_bytes);
    ASSERT_LE(bytes, 289 << 20);
    ASSERT_EQ(unfused_config(problem).segment_sums_bytes, 0);
    ASSERT_EQ(unfused_config(problem).queues_bytes, 0);
  }
  EXPECT_EQ(choose(backward({0, 512, 16384}), kH200, {}).plan.workspace_bytes, 0);
}

}  // namespace
}  // namespace freenorm::detail
