// The estimate in a plan, and the comparison of two pairs of calls that rests on it.
#include "host/cost/estimate.h"

#include <gtest/gtest.h>

#include "../host/imagined_devices.h"
#include "host/activation_backward/cost.h"
#include "host/linear_norm/cost.h"
#include "host/norm_linear/cost.h"

namespace freenorm::detail {
namespace {

template <class Problem>
Plan plan(const Problem& problem, const PlanRequest& request = {},
          const DeviceFacts& device = kH200) {
  return choose_with_estimate(problem, device, request).plan;
}

NormLinearProblem plain(std::int64_t m, std::int64_t k, std::int64_t n) {
  return {.m = m, .k = k, .widths = {n}, .skips_norm = true};
}

NormLinearProblem with_residual(std::int64_t m, std::int64_t k, std::int64_t n) {
  NormLinearProblem problem = plain(m, k, n);
  problem.adds_residual = true;
  return problem;
}

// An RMSNorm with a gain comes before the linear layer.
NormLinearProblem pre_norm(std::int64_t m, std::int64_t k, std::int64_t n) {
  return {.m = m, .k = k, .widths = {n}, .only_scales = true, .needs_fold = true};
}

// It reads a 16-bit residual, and writes the sum.
LinearNormProblem post_norm(std::int64_t m, std::int64_t k, std::int64_t n) {
  return {.m = m, .k = k, .n = n, .stream_bytes = 4};
}

// The time of a seam's split form with its norm fused, over that of the form that stores the norm.
double split_over_whole(std::int64_t m, std::int64_t width, std::int64_t outputs) {
  return (plan(with_residual(m, width, width)).microseconds +
          plan(pre_norm(m, width, outputs), {Path::kFused}).microseconds) /
         (plan(post_norm(m, width, width)).microseconds +
          plan(plain(m, width, outputs)).microseconds);
}

TEST(Estimate, IsInMicroseconds) {
  // An H200 takes about 1500 us for this product, and about 11 us to read the small one's weight.
  EXPECT_NEAR(plan(plain(8192, 8192, 8192)).microseconds, 1500, 400);
  EXPECT_NEAR(plan(with_residual(16, 4096, 4096)).microseconds, 11, 4);
}

TEST(Estimate, IsThatOfTheChosenPath) {
  const NormLinearProblem problem = pre_norm(16, 4096, 4096);
  const Plan fastest = plan(problem);
  EXPECT_EQ(fastest.microseconds, plan(problem, {fastest.path}).microseconds);
  EXPECT_LT(fastest.microseconds, plan(problem, {Path::kLazy}).microseconds);
  EXPECT_LT(fastest.microseconds, plan(problem, {Path::kUnfused}).microseconds);
}

TEST(Estimate, FollowsTheRequestedSms) {
  const LinearNormProblem problem = post_norm(32768, 1024, 1024);
  EXPECT_GT(plan(problem, {.sm_count = 32}).microseconds, 2 * plan(problem).microseconds);
}

TEST(Estimate, IsPositiveOnEveryGpuEvenWithNoTermsToSum) {
  for (const DeviceFacts& device : {kH200, kFewSms, kNoClusters, kA100}) {
    EXPECT_GT(plan(pre_norm(300, 256, 256), {}, device).microseconds, 0);
    for (const std::int64_t k : {0, 256}) {
      const PlanRequest request{k == 0 ? Path::kUnfused : Path::kFastest};
      EXPECT_GT(plan(post_norm(300, k, 256), request, device).microseconds, 0);
      EXPECT_GT(plan(with_residual(300, k, 256), request, device).microseconds, 0);
      EXPECT_GT(plan(ActivationBackwardProblem{plain(300, k, 256)}, request, device).microseconds,
                0);
    }
  }
}

TEST(Estimate, IsZeroWhereThereIsNone) {
  EXPECT_EQ(plan(post_norm(0, 256, 256)).microseconds, 0);
  EXPECT_EQ(plan(pre_norm(0, 256, 256)).microseconds, 0);
  EXPECT_EQ(plan(ActivationBackwardProblem{plain(0, 256, 256)}).microseconds, 0);
  NormLinearProblem refused = plain(300, 256, 256);
  refused.suits_cublas = false;
  EXPECT_EQ(plan(refused, {}, kA100).microseconds, 0);
}

TEST(Estimate, FavoursTheSplitSeamWithManyRowsAndInDecoding) {
  EXPECT_LT(split_over_whole(32768, 768, 768), 1);
  EXPECT_LT(split_over_whole(16384, 2048, 2048), 1);
  EXPECT_LT(split_over_whole(16, 4096, 4096), 1);
}

TEST(Estimate, FavoursTheWholeSeamWhereTheSecondWeightIsLarge) {
  EXPECT_GT(split_over_whole(2048, 1024, 32768), 1);
}

}  // namespace
}  // namespace freenorm::detail
