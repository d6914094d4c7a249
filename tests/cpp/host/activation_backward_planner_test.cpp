// The planner of linear_activation_backward, on real and imagined GPUs.
#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <vector>

#include "../support/log_uniform.h"
#include "../support/queue_bytes.h"
#include "host/activation_backward/planner.h"
#include "host/norm_linear/planner.h"
#include "host/runtime/errors.h"
#include "imagined_devices.h"

namespace freenorm::detail {
namespace {

ActivationBackwardProblem backward(std::int64_t m, std::int64_t k, std::int64_t n, int biases = 2) {
  return {{.m = m, .k = k, .widths = {n}, .skips_norm = true, .activation = Activation::kGelu},
          biases};
}

std::vector<ActivationBackwardProblem> random_problems() {
  std::mt19937 random(0);
  std::vector problems{backward(1, 8, 8), backward(kMaxExtent, 8, 8), backward(1, kMaxExtent, 8),
                       backward(1, 8, kMaxExtent)};
  for (int i = 0; i < 100; ++i) {
    const std::int64_t m = log_uniform(24, random);
    const std::int64_t k = 8 * log_uniform(11, random);
    problems.push_back(backward(m, k, 8 * log_uniform(13, random), i % 3));
  }
  return problems;
}

void expect_room_for_parts(const ActivationBackwardProblem& problem,
                           const ActivationBackwardChoice& choice) {
  EXPECT_GT(choice.parts, 0);
  EXPECT_GE(choice.part_columns, problem.gemm.n());
  EXPECT_EQ(choice.part_columns % 8, 0);
  EXPECT_GE(choice.parts_bytes(), sizeof(float) * choice.parts * choice.part_columns);
  EXPECT_EQ(choice.parts_bytes() % Workspace::kAlignment, 0);
  EXPECT_EQ(choice.plan.workspace_bytes, problem.bias_gradients * choice.parts_bytes() +
                                             queue_bytes(choice.fused) + choice.scratch_bytes);
}

// Each warp stores the sums of its rows of a tile, if there are any. Nothing else clears them.
void expect_one_store_to_each_part(const ActivationBackwardProblem& problem,
                                   const ActivationBackwardChoice& choice) {
  ASSERT_TRUE(choice.fused);
  const auto [shape, schedule] = choice.fused.value_or(GemmConfig{});
  ASSERT_EQ(choice.parts, ceil_div<std::int64_t>(problem.gemm.m, kWarpRows));
  ASSERT_EQ(choice.part_columns, schedule.column_tiles * shape.columns);
  std::vector stores(choice.parts, std::vector(schedule.column_tiles, 0));
  for (int cta = 0; cta < schedule.ctas(); ++cta) {
    const Assignment work = schedule.assignment(cta);
    for (int index = 0; index < work.tiles; ++index) {
      const TileIndex tile = work.at(index);
      const int first = tile.row * shape.consumer_warps();
      for (int part = first; part < std::min(first + shape.consumer_warps(), choice.parts);
           ++part) {
        ++stores[part].at(tile.column);
      }
    }
  }
  for (const std::vector<int>& row : stores) {
    ASSERT_EQ(std::ranges::count(row, 1), schedule.column_tiles);
  }
}

TEST(ActivationBackwardPlanner, CanFuseAnyShapeOnRequestWithAGateTile) {
  for (const DeviceFacts& device : kHoppers) {
    for (const ActivationBackwardProblem& problem : random_problems()) {
      const ActivationBackwardChoice choice = choose(problem, device, {.path = Path::kFused});
      const Plan& plan = choice.plan;
      ASSERT_EQ(plan.path, Path::kOneTile);
      ASSERT_EQ(std::ranges::count(kGateTileShapes, TileShape{plan.tile_rows, plan.tile_columns}),
                1);
      ASSERT_LE(plan.ctas / plan.cluster_size, device.resident_clusters[plan.cluster_size]);
      ASSERT_EQ(choice.scratch_bytes, 0);
      expect_room_for_parts(problem, choice);
    }
  }
}

TEST(ActivationBackwardPlanner, EveryPartOfTheColumnSumsIsStoredOnceUnderAnySchedule) {
  std::mt19937 random(0);
  for (int i = 0; i < 100; ++i) {
    const std::int64_t m = log_uniform(14, random);
    const ActivationBackwardProblem problem = backward(m, 512, 8 * log_uniform(10, random));
    const auto sm_count = static_cast<int>(log_uniform(7.1, random));
    const DeviceFacts device = as_requested(kH200, {.sm_count = sm_count});
    for (const auto& [tile, schedule] :
         lazy_candidates(m, problem.gemm, device, GemmRow<ActivationBackward>::kTiles)) {
      const PlanRequest request{Path::kOneTile,        tile.rows, tile.columns,
                                schedule.cluster_size, sm_count,  schedule.wave_width};
      ASSERT_NO_FATAL_FAILURE(
          expect_one_store_to_each_part(problem, choose(problem, kH200, request)))
          << m << " x " << problem.gemm.n() << " on " << sm_count << " SMs";
    }
  }
}

// A stripe with no rows would only add zeros, and the kernel counts its threads in 32 bits.
TEST(ActivationBackwardPlanner, TheUnfusedPathHasARowForEachPartAndABoundedGrid) {
  for (const ActivationBackwardProblem& problem : random_problems()) {
    const ActivationBackwardChoice choice = choose(problem, kH200, {.path = Path::kUnfused});
    ASSERT_FALSE(choice.fused);
    ASSERT_LE(choice.parts, problem.gemm.m);
    ASSERT_LE(std::int64_t{choice.parts} * choice.part_columns,
              (std::int64_t{1} << 21) + choice.part_columns);
    ASSERT_GT(choice.scratch_bytes, 0);
    expect_room_for_parts(problem, choice);
  }
  const ActivationBackwardProblem odd = backward(301, 7, 257);
  expect_room_for_parts(odd, choose(odd, kA100, {}));
}

TEST(ActivationBackwardPlanner, AnEmptyCallHasNoPartsAndNeedsNoWorkspace) {
  ActivationBackwardProblem no_columns = backward(5, 512, 512);
  no_columns.gemm.widths.clear();
  for (const ActivationBackwardProblem& problem : {backward(0, 512, 512), no_columns}) {
    const ActivationBackwardChoice choice = choose(problem, kH200, {.path = Path::kFused});
    EXPECT_FALSE(choice.fused);
    EXPECT_EQ(choice.parts, 0);
    EXPECT_EQ(choice.plan.workspace_bytes, 0);
  }
}

TEST(ActivationBackwardPlanner, SaysWhatItRunsAndWhy) {
  ActivationBackwardProblem problem = backward(4096, 512, 512);
  const Plan fused = choose(problem, kH200, {Path::kOneTile, 64, 256, 1, 2}).plan;
  EXPECT_EQ(fused.operation, Operation::kLinearActivationBackward);
  EXPECT_EQ(fused.kernel(),
            "GEMM with an activation-backward epilogue: 64x256 tiles, 2 CTAs in clusters of 1");
  const Plan on_ampere = choose(problem, kA100, {}).plan;
  EXPECT_EQ(on_ampere.kernel(), "cuBLASLt, then the activation's backward pass");
  EXPECT_STREQ(on_ampere.reason, "the fused kernels need a Hopper GPU");
  problem.gemm.unsupported_reason = "an awkward weight";
  EXPECT_STREQ(choose(problem, kH200, {}).plan.reason, "an awkward weight");
}

TEST(ActivationBackwardPlanner, NamesNoGemmWhereThereIsNone) {
  const Plan plan = choose_without_gemm(backward(4096, 0, 512)).plan;
  EXPECT_EQ(plan.operation, Operation::kActivationBackward);
  EXPECT_EQ(plan.kernel(), "the activation's backward pass");
  EXPECT_FALSE(plan.fused());
}

TEST(ActivationBackwardPlanner, FusesWhatCublasCannotTake) {
  for (ActivationBackwardProblem problem : random_problems()) {
    problem.gemm.suits_cublas = false;
    ASSERT_TRUE(choose(problem, kH200, {}).fused);
  }
}

TEST(ActivationBackwardPlanner, RefusesImpossibleRequests) {
  ActivationBackwardProblem problem = backward(4096, 512, 64);
  const auto code = [&](const PlanRequest& request, const DeviceFacts& device = kH200) {
    return status_of([&] { choose(problem, device, request); }).code;
  };
  for (const TileShape tile : kTileShapes) {
    EXPECT_EQ(code({Path::kFused, tile.rows, tile.columns}),
              can_gate(tile) ? StatusCode::kOk : StatusCode::kUnsupported);
  }
  for (const Path path : {Path::kCluster, Path::kGlobal, Path::kLazy, Path::kDecode}) {
    EXPECT_EQ(code({.path = path}), StatusCode::kUnsupported);
  }
  EXPECT_EQ(code({.path = Path::kFused}, kA100), StatusCode::kUnsupported);
  EXPECT_EQ(code({.path = Path::kFused, .cluster_size = 2}, kNoClusters), StatusCode::kUnsupported);
  EXPECT_EQ(code({.path = Path::kFused, .cluster_size = 2, .sm_count = 1}),
            StatusCode::kUnsupported);
  EXPECT_EQ(code({.sm_count = -1}), StatusCode::kInvalidArgument);
  problem.gemm.unsupported_reason = "an awkward weight";
  EXPECT_EQ(code({.path = Path::kFused}), StatusCode::kUnsupported);
}

}  // namespace
}  // namespace freenorm::detail
