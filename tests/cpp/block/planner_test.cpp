// Which calls of linear_norm get the block's epilogue, and what is refused.
#include <gtest/gtest.h>

#include "../host/imagined_devices.h"
#include "../host/imagined_operands.h"
#include "gemm/kernel_table.h"
#include "host/linear_norm/operation.h"

namespace freenorm::detail {
namespace {

using Arguments = LinearNormArguments;
using Change = std::function<void(Arguments&)>;

constexpr int kM = 128 * 197;  // 128 samples of 197 rows, or 197 of 128.
constexpr int kN = 768;
constexpr DType kFloat = DType::kFloat32;
constexpr std::uint64_t kSeed = 0;

Arguments changed(const Change& change) {
  Arguments arguments{.x = matrix(kM, 3072),
                      .weight = matrix(kN, 3072),
                      .residual = matrix(kM, kN, kFloat),
                      .output = matrix(kM, kN)};
  change(arguments);
  return arguments;
}

Plan plan_of(const Change& change) {
  const Arguments arguments = changed(change);
  validate(arguments, Purpose::kRun);
  return choose(problem_of(arguments), kH200, {}).plan;
}

TEST(BlockPlanner, ACallWithNoOptionKeepsThePostNormEpilogue) {
  EXPECT_EQ(plan_of([](Arguments&) {}).operation, Operation::kForward);
  EXPECT_EQ(plan_of([](Arguments& a) { a.branch.dropout = {0, &kSeed}; }).operation,
            Operation::kForward);
}

TEST(BlockPlanner, FusesEachOption) {
  const std::vector<Change> changes{
      [](Arguments& a) { a.branch.dropout = {0.1F, &kSeed}; },
      [](Arguments& a) { a.branch.norm = Norm{}; },
      [](Arguments& a) { a.branch.scale = matrix(1, kN); },
      [](Arguments& a) { a.branch.scale = matrix(197, 1); },
      [](Arguments& a) { a.branch_saves.rows = matrix(kM, kN); },
      [](Arguments& a) { a.sample_affine.bias = matrix(128, kN, kFloat); },
      [](Arguments& a) { a.output_copy = matrix(kM, kN, kFloat); },
      [](Arguments& a) { a.output.dtype = kFloat, a.post_residual = a.residual; },
      [](Arguments& a) { a.output.dtype = kFloat, a.skips_norm = true; },
  };
  for (const Change& change : changes) {
    const Plan plan = plan_of(change);
    EXPECT_TRUE(plan.fused()) << plan.reason;
    EXPECT_EQ(plan.operation, Operation::kBlock);
  }
}

TEST(BlockPlanner, LeavesUnfusedWhatTheEpilogueCannotDo) {
  const std::vector<Change> changes{
      [](Arguments& a) { a.branch.scale = matrix(394, 1); },
      [](Arguments& a) { a.sample_affine.weight = matrix(kM, kN); },
      [](Arguments& a) { a.branch_saves.rows = matrix(kM, kN, kFloat); },
      [](Arguments& a) { a.output_copy = matrix(kM, kN, DType::kFloat16); },
      [](Arguments& a) { a.skips_norm = true; },
      [](Arguments& a) { a.branch.norm = Norm{}, a.post_residual = matrix(kM, kN); },
  };
  for (const Change& change : changes) {
    EXPECT_FALSE(plan_of(change).fused());
    EXPECT_STRNE(problem_of(changed(change)).unsupported_reason, nullptr);
  }
}

TEST(BlockPlanner, ABranchNormTakesTheMailboxsPlaceInOneTileOnly) {
  const LinearNormProblem problem =
      problem_of(changed([](Arguments& a) { a.branch.norm = Norm{}; }));
  std::vector<TileShape> in_clusters;
  for (const LinearNormFusedConfig& config : fused_candidates(problem, kH200)) {
    if (config.transport == Transport::kCluster) {
      in_clusters.push_back(config.tile);
    }
  }
  EXPECT_EQ(in_clusters, (std::vector<TileShape>{{128, 128}}));
}

TEST(BlockPlanner, NamesTheArgumentAtFault) {
  const Mistakes<Arguments> mistakes{
      {"branch.dropout.rate is 2", [](Arguments& a) { a.branch.dropout = {2, &kSeed}; }},
      {"branch.scale has 3 rows", [](Arguments& a) { a.branch.scale = matrix(3, kN); }},
      {"output_copy has shape", [](Arguments& a) { a.output_copy = matrix(1, kN); }},
      {"sum_copy is present", [](Arguments& a) { a.skips_norm = true, a.sum_copy = a.output; }},
      {"post_residual is present",
       [](Arguments& a) { a.skips_norm = true, a.post_residual = a.residual; }},
  };
  expect_complaints([](const Change& change) { validate(changed(change), Purpose::kRun); },
                    mistakes);
}

TEST(SampleRows, NoTileHasMoreThanTwoSamples) {
  for (int per_sample = kBlockTileRows; per_sample < 3 * kBlockTileRows; ++per_sample) {
    const SampleRows rows{5 * per_sample, per_sample};
    for (int first = 0; first < rows.rows; first += kBlockTileRows) {
      const int boundary = rows.start_of_sample(first + kBlockTileRows - 1);
      for (int row = first; row < std::min(first + kBlockTileRows, rows.rows); ++row) {
        ASSERT_EQ(row / per_sample, (row < boundary ? boundary - 1 : boundary) / per_sample);
      }
    }
  }
}

}  // namespace
}  // namespace freenorm::detail
