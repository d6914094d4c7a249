// The planner of norm_linear, on real and imagined GPUs.
#include <gtest/gtest.h>

#include <algorithm>
#include <random>

#include "../support/log_uniform.h"
#include "../support/queue_bytes.h"
#include "device/linear_table.h"
#include "host/norm_linear/planner.h"
#include "host/runtime/errors.h"
#include "imagined_devices.h"

namespace freenorm::detail {
namespace {

constexpr std::int64_t kWidest = 131072;

NormLinearProblem rms(std::int64_t m, std::int64_t k, std::int64_t n) {
  return {.m = m, .k = k, .widths = {n}, .only_scales = true, .needs_fold = true};
}

Plan plan(const NormLinearProblem& problem, const PlanRequest& request = {},
          const DeviceFacts& device = kH200) {
  return choose(problem, device, request).plan;
}

std::vector<NormLinearProblem> random_problems() {
  std::mt19937 random(0);
  const auto coin = [&] { return std::bernoulli_distribution()(random); };
  std::vector<NormLinearProblem> problems{rms(1, 8, 8), rms(kMaxExtent, 8, 8),
                                          rms(1, kMaxExtent, 8), rms(64, kWidest, kWidest),
                                          rms(kMaxExtent, kWidest, kWidest)};
  for (int i = 0; i < 300; ++i) {
    NormLinearProblem problem{.m = log_uniform(coin() ? 7 : 26, random),
                              .k = 8 * log_uniform(14, random)};
    problem.widths.resize(coin() ? 1 : 1 + i % kMaxLinears);
    std::ranges::generate(problem.widths, [&] { return 8 * log_uniform(14, random); });
    problem.weights_transposed = coin();
    problem.subtracts_mean = problem.has_terms = coin();
    problem.only_scales = !problem.subtracts_mean;
    problem.needs_fold = coin();
    problem.second_pass = coin() ? SecondPass::kNone : SecondPass::kFromFp32;
    problems.push_back(problem);
  }
  return problems;
}

template <class Check>
void for_each_decode_candidate(Check check) {
  int count = 0;
  for (const DeviceFacts& device : kHoppers) {
    for (NormLinearProblem problem : random_problems()) {
      problem.skips_norm = problem.m % 3 == 0;
      for (const DecodeShape& shape : decode_candidates(problem, device)) {
        check(shape, problem, device);
        ASSERT_FALSE(testing::Test::HasFailure())
            << problem.m << " rows of " << problem.k << ", " << shape.columns << " columns, "
            << shape.splits << " splits";
        ++count;
      }
    }
  }
  EXPECT_GT(count, 0);
}

void expect_runnable(const GemmConfig& config, const NormLinearProblem& problem,
                     const DeviceFacts& device) {
  const TileSchedule& schedule = config.schedule;
  std::int64_t column_tiles = 0;
  for (const std::int64_t width : problem.widths) {
    column_tiles += ceil_div<std::int64_t>(width, config.tile.columns);
  }
  EXPECT_EQ(schedule.column_tiles, column_tiles);
  EXPECT_EQ(schedule.row_tiles, ceil_div<std::int64_t>(problem.m, config.tile.rows));
  EXPECT_GT(schedule.ctas(), 0);
  EXPECT_LE(schedule.wave_width, schedule.column_tiles);
  EXPECT_LE(schedule.wave_height, round_up(schedule.row_tiles, schedule.stack_height()));
  EXPECT_EQ(schedule.wave_height % schedule.stack_height(), 0);
  EXPECT_LE(schedule.ctas() / schedule.cluster_size,
            device.resident_clusters[schedule.cluster_size]);
}

TEST(NormLinearPlanner, ALongCallTakesLoneCtasAndWidensItsWaveForDeepRows) {
  const Plan shallow = plan(rms(262144, 512, 2048));
  const Plan deep = plan(rms(16384, 2048, 3072));
  EXPECT_EQ(shallow.cluster_size, 1);
  EXPECT_EQ(deep.cluster_size, 1);
  EXPECT_EQ(shallow.band_width, 1);
  EXPECT_GT(deep.band_width, 1);
}

TEST(NormLinearPlanner, EveryLazyCandidateCoversTheProblemAndIsResidentAtOnce) {
  for (const DeviceFacts& device : kHoppers) {
    for (const NormLinearProblem& problem : random_problems()) {
      for (const GemmConfig& config : lazy_candidates(problem.m, problem, device)) {
        expect_runnable(config, problem, device);
      }
    }
  }
}

TEST(NormLinearPlanner, EveryDecodeCandidateFitsTheKernelAndTheDevice) {
  for_each_decode_candidate([](const DecodeShape& shape, const NormLinearProblem& problem,
                               const DeviceFacts& device) {
    EXPECT_EQ(shape.rows, problem.m);
    EXPECT_LE(shape.rows, DecodeShape::kMaxRows);
    EXPECT_LE(shape.columns, DecodeShape::kMaxColumns);
    EXPECT_EQ(
        shape.columns % (problem.weights_transposed ? kBoxColumns : DecodeShape::kColumnMultiple),
        0);
    EXPECT_GE(shape.stages, 2);
    EXPECT_LE(shape.stages, DecodeShape::kMaxStages);
    EXPECT_LE(shape.shared_bytes(), kMaxSharedBytes);
    EXPECT_GT(device.resident_clusters[shape.splits], 0);
  });
}

TEST(NormLinearPlanner, DecodeSlicesCoverKAndNoneIsEmpty) {
  for_each_decode_candidate(
      [](const DecodeShape& shape, const NormLinearProblem& problem, const DeviceFacts&) {
        EXPECT_EQ(shape.first_k_block(0), 0);
        EXPECT_EQ(shape.first_k_block(shape.splits), ceil_div<std::int64_t>(problem.k, kBlockK));
        for (int rank = 0; rank < shape.splits; ++rank) {
          const int k_blocks = shape.first_k_block(rank + 1) - shape.first_k_block(rank);
          EXPECT_GT(k_blocks, 0);
          EXPECT_LE(k_blocks, shape.slice_k_blocks());
        }
      });
}

// A wgmma reads whole boxes of columns, and a warp all of its rows, however few of them exist.
TEST(NormLinearPlanner, DecodeReadsPastItsLastBoxesStayInSharedMemory) {
  for_each_decode_candidate(
      [](const DecodeShape& shape, const NormLinearProblem&, const DeviceFacts&) {
        const int allocated = shape.shared_bytes() - DecodeShape::kControlBytes;
        const int last_weight_box = shape.x_offset() - shape.weight_box_bytes();
        const int last_x_box = shape.affine_offset() - shape.x_box_bytes();
        EXPECT_LE(last_weight_box + round_up(shape.columns, kBoxRows) * kLineBytes, allocated);
        EXPECT_LE(last_x_box + round_up(shape.rows, kWarpRows) * kLineBytes, allocated);
      });
}

TEST(NormLinearPlanner, CanFuseAnyShapeOnRequest) {
  for (const DeviceFacts& device : kHoppers) {
    for (const NormLinearProblem& problem : random_problems()) {
      ASSERT_TRUE(plan(problem, {.path = Path::kFused}, device).fused());
    }
  }
}

TEST(NormLinearPlanner, AFoldsWorkspaceHoldsTheWeightsWhateverTheRows) {
  const auto beside_the_queues = [](const NormLinearProblem& problem) {
    const NormLinearChoice choice = choose(problem, kH200, {.path = Path::kLazy});
    EXPECT_EQ(choice.plan.kernel().starts_with("a fold of the weights"), problem.needs_fold);
    return choice.plan.workspace_bytes - queue_bytes(std::get<GemmConfig>(choice.config));
  };
  for (NormLinearProblem problem : random_problems()) {
    const std::size_t bytes = beside_the_queues(problem);
    if (problem.needs_fold) {
      const std::size_t contents = problem.n() * (problem.k * 2 + std::int64_t{kFoldedTerms} * 4);
      ASSERT_GE(bytes, contents);
      ASSERT_LE(bytes, contents + 2 * problem.widths.size() * Workspace::kAlignment);
    } else {
      ASSERT_EQ(bytes, 0);
    }
    problem.m = kMaxExtent;
    ASSERT_EQ(beside_the_queues(problem), bytes);
  }
}

TEST(NormLinearPlanner, BoundsTheOtherWorkspaces) {
  for (const NormLinearProblem& problem : random_problems()) {
    if (problem.k > kWidest) {
      continue;  // A row batch has at least one row, however long.
    }
    for (const int tile_rows : {0, 128}) {
      const NormLinearChoice choice = choose(problem, kH200, {Path::kUnfused, tile_rows});
      const auto& config = std::get<NormThenGemmConfig>(choice.config);
      ASSERT_EQ(config.gemm.has_value(), tile_rows > 0);
      ASSERT_GE(config.row_batch_size, 1);
      ASSERT_LE(config.row_batch_size, problem.m);
      ASSERT_GE(config.normalized_bytes, config.row_batch_size * problem.k * 2);
      ASSERT_EQ(choice.plan.workspace_bytes, queue_bytes(config.gemm) + config.normalized_bytes +
                                                 config.product_bytes + config.scratch_bytes);
      ASSERT_LE(choice.plan.workspace_bytes, 289 << 20);
    }
  }
  EXPECT_EQ(plan(rms(16, 4096, 4096), {.path = Path::kDecode}).workspace_bytes, 0);
  EXPECT_EQ(plan(rms(0, 512, 512)).workspace_bytes, 0);
}

TEST(NormLinearPlanner, DecodesAFewRowsAndIsLazyWithMany) {
  for (int m = 1; m <= 64; ++m) {
    EXPECT_EQ(plan(rms(m, 4096, 6144)).path, Path::kDecode) << m;
  }
  EXPECT_EQ(plan(rms(262144, 512, 512)).path, Path::kLazy);
}

TEST(NormLinearPlanner, SaysWhyItDoesNotFuse) {
  const auto expect_reason = [](const Plan& unfused, const char* reason) {
    EXPECT_FALSE(unfused.fused());
    EXPECT_TRUE(unfused.norm_comes_first);
    EXPECT_STREQ(unfused.reason, reason);
  };
  NormLinearProblem problem = rms(4096, 512, 512);
  expect_reason(plan(problem, {}, kA100), "the fused kernels need a Hopper GPU");
  expect_reason(plan(problem, {.path = Path::kUnfused}), "it was requested");
  expect_reason(plan(problem, {.tile_rows = 7}), "no kernel for this shape matches the request");
  expect_reason(plan(rms(0, 512, 512)), "there is nothing to compute");
  problem.x_unsupported_reason = "an awkward x";
  expect_reason(plan(problem), "an awkward x");
  problem.unsupported_reason = "an awkward weight";
  expect_reason(plan(problem), "an awkward weight");
  EXPECT_EQ(plan(problem).ctas, 0);  // Nor can our plain GEMM take that weight.
}

TEST(NormLinearPlanner, RefusesImpossibleRequests) {
  const auto code = [](const NormLinearProblem& problem, const PlanRequest& request,
                       const DeviceFacts& device = kH200) {
    return status_of([&] { plan(problem, request, device); }).code;
  };
  NormLinearProblem problem = rms(64, 512, 512);
  EXPECT_EQ(code(rms(65, 512, 512), {.path = Path::kDecode}), StatusCode::kUnsupported);
  EXPECT_EQ(code(problem, {.path = Path::kCluster}), StatusCode::kUnsupported);
  EXPECT_EQ(code(problem, {.path = Path::kLazy, .tile_rows = 7}), StatusCode::kUnsupported);
  EXPECT_EQ(code(problem, {.path = Path::kUnfused, .tile_rows = 7}), StatusCode::kUnsupported);
  EXPECT_EQ(code(problem, {.path = Path::kDecode, .cluster_size = 2}, kNoClusters),
            StatusCode::kUnsupported);
  EXPECT_EQ(code(problem, {.path = Path::kFused}, kA100), StatusCode::kUnsupported);
  EXPECT_EQ(code(problem, {.sm_count = -1}), StatusCode::kInvalidArgument);
  problem.x_unsupported_reason = "an awkward x";
  EXPECT_EQ(code(problem, {.path = Path::kFused}), StatusCode::kUnsupported);
}

NormLinearProblem without_norm(NormLinearProblem problem) {
  problem.skips_norm = true;
  problem.subtracts_mean = problem.needs_fold = false;
  return problem;
}

TEST(NormLinearPlanner, ASkippedNormNeedsNoRoomForX) {
  for (const NormLinearProblem& problem : random_problems()) {
    for (const PlanRequest& request : {PlanRequest{}, {Path::kUnfused}, {Path::kUnfused, 128}}) {
      const NormLinearChoice choice = choose(without_norm(problem), kH200, request);
      if (choice.plan.path == Path::kDecode) {
        ASSERT_EQ(request.path, Path::kFastest);
        ASSERT_EQ(choice.plan.workspace_bytes, 0);
        continue;
      }
      const auto& config = std::get<NormThenGemmConfig>(choice.config);
      ASSERT_EQ(config.normalized_bytes, 0);
      ASSERT_EQ(choice.plan.workspace_bytes, config.gemm
                                                 ? queue_bytes(config.gemm)
                                                 : config.product_bytes + config.scratch_bytes);
      ASSERT_TRUE(config.product_bytes > 0 || config.row_batch_size == problem.m);
    }
  }
  EXPECT_EQ(plan(without_norm(rms(0, 512, 512))).workspace_bytes, 0);
}

TEST(NormLinearPlanner, ASkippedNormLeavesAGemmThatIsFusedIfItIsOurs) {
  const NormLinearProblem problem = without_norm(rms(64, 512, 512));
  EXPECT_FALSE(plan(problem, {Path::kUnfused}).fused());
  EXPECT_TRUE(plan(problem, {Path::kUnfused, 64, 256}).fused());
  EXPECT_EQ(plan(problem).operation, Operation::kLinear);
  EXPECT_STREQ(plan(problem).reason, "there is no norm");
  EXPECT_EQ(plan(problem, {}, kA100).kernel(), "cuBLASLt");
  EXPECT_EQ(plan(problem, {Path::kUnfused, 64, 256, 1, 0, 2}).kernel(),
            "a plain GEMM: 64x256 tiles, 2 CTAs in clusters of 1");
  EXPECT_EQ(plan(problem, {Path::kDecode}).path, Path::kDecode);
  EXPECT_TRUE(plan(problem, {Path::kDecode}).fused());
  for (const Path path : {Path::kFused, Path::kLazy}) {
    const Status status = status_of([&] { plan(problem, {.path = path}); });
    EXPECT_EQ(status.code, StatusCode::kUnsupported);
    EXPECT_EQ(status.message, "request.path asks for a fused kernel, but there is no norm");
  }
}

}  // namespace
}  // namespace freenorm::detail
