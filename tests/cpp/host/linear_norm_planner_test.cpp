// The planner, on real and imagined GPUs.
#include "host/linear_norm_planner.h"

#include <gtest/gtest.h>

#include <cmath>
#include <random>

#include "host/errors.h"
#include "imagined_devices.h"

namespace freenorm::detail {
namespace {

Plan plan(std::int64_t m, std::int64_t k, std::int64_t n, const PlanRequest& request = {},
          const DeviceFacts& device = kH200) {
  return choose({m, k, n}, device, request).plan;
}

std::vector<Problem> random_problems() {
  std::mt19937 random(0);
  const auto log_uniform = [&](double bits) {
    return static_cast<std::int64_t>(std::exp2(std::uniform_real_distribution(0.0, bits)(random)));
  };
  std::vector<Problem> problems{{kMaxExtent, 8, 8}, {1, kMaxExtent, 16384}};
  for (int i = 0; i < 2000; ++i) {
    problems.push_back({log_uniform(26), 8 * log_uniform(12), 8 * log_uniform(11)});
  }
  return problems;
}

void expect_runnable(const FusedConfig& config, const Problem& problem, const DeviceFacts& device) {
  const TileSchedule& schedule = config.schedule;
  EXPECT_GE(std::int64_t{schedule.row_tiles} * config.tile.rows, problem.m);
  EXPECT_GE(schedule.column_tiles * config.tile.columns, problem.n);
  EXPECT_LT((schedule.column_tiles - 1) * config.tile.columns, problem.n);
  EXPECT_EQ(schedule.band_height % schedule.stack_height(), 0);
  EXPECT_LE(schedule.ctas() / schedule.cluster_size,
            device.resident_clusters[schedule.cluster_size]);
  EXPECT_EQ(config.transport == Transport::kNone, schedule.column_tiles == 1);
  EXPECT_EQ(config.transport == Transport::kCluster,
            schedule.cluster_axis == ClusterAxis::kColumns);
  EXPECT_TRUE(config.transport != Transport::kGlobal || device.launches_cooperatively);
}

TEST(Planner, EveryCandidateCoversTheProblemAndIsResidentAtOnce) {
  for (const DeviceFacts& device : {kH200, kPartition, kNoClusters, kNoCooperation}) {
    for (const Problem& problem : random_problems()) {
      for (const FusedConfig& config : fused_candidates(problem, device)) {
        expect_runnable(config, problem, device);
      }
    }
  }
}

TEST(Planner, CanFuseAnyRowUpTo16384InAFixedWorkspace) {
  for (const Problem& problem : random_problems()) {
    const Plan fused = choose(problem, kH200, {.path = Path::kFused}).plan;
    ASSERT_TRUE(fused.fused());
    ASSERT_LE(fused.workspace_bytes, 132 * 4096);
  }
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
  EXPECT_EQ(plan(64, 256, 1024).tile_rows, 64);
}

TEST(Planner, LeavesAFewDeepTilesToCublas) { EXPECT_FALSE(plan(16, 65536, 256).fused()); }

TEST(Planner, SaysWhyItCannotFuse) {
  EXPECT_STREQ(plan(4096, 512, 512, {}, kA100).reason, "the fused kernels need a Hopper GPU");
  EXPECT_STREQ(plan(4096, 512, 65536).reason,
               "a row needs more CTAs than the GPU can run together");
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
  for (const Problem& problem : random_problems()) {
    const UnfusedConfig config = unfused_config(problem);
    ASSERT_GE(config.product_bytes, config.slab_rows * problem.n * 4);
    ASSERT_LE(config.product_bytes + config.scratch_bytes, 288 << 20);
    ASSERT_LE(config.slab_rows, problem.m);
  }
  EXPECT_EQ(plan(0, 512, 512).workspace_bytes, 0);
}

}  // namespace
}  // namespace freenorm::detail
