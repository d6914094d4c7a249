// What the planners do in a build whose FREENORM_DTYPES leaves out fp16.
#include <gtest/gtest.h>

#include "attention_verdicts.h"
#include "host/activation_backward/planner.h"
#include "host/linear_norm/planner.h"
#include "host/norm_linear/planner.h"

namespace freenorm::detail {
namespace {

constexpr DeviceFacts kOnlyBFloat16 = [] {
  DeviceFacts device = kH200;
  device.built_dtypes = bit_of(DType::kBFloat16);
  return device;
}();

// Imagined memory: the planners read only its alignment.
Matrix matrix(DType dtype, std::int64_t rows = 4096) { return {nullptr, dtype, rows, 1024}; }

// `problem_in(dtype)` gives a problem that can be fused.
template <class ProblemIn>
void expect_unfused_only_in_fp16(ProblemIn problem_in) {
  const PlanRequest fused{.path = Path::kFused};
  EXPECT_TRUE(choose(problem_in(DType::kBFloat16), kOnlyBFloat16, fused).plan.fused());

  const auto problem = problem_in(DType::kFloat16);
  EXPECT_TRUE(choose(problem, kH200, fused).plan.fused());
  const Plan plan = choose(problem, kOnlyBFloat16, {}).plan;
  EXPECT_FALSE(plan.fused());
  EXPECT_EQ(plan.ctas, 0);
  EXPECT_STREQ(plan.reason, kDTypeLeftOut);
  const Status status = status_of([&] { choose(problem, kOnlyBFloat16, fused); });
  EXPECT_EQ(status.code, StatusCode::kUnsupported);
  EXPECT_TRUE(status.message.ends_with("FREENORM_DTYPES")) << status.message;
}

TEST(LeftOutDType, LinearNormGoesUnfused) {
  expect_unfused_only_in_fp16([](DType dtype) {
    return problem_of(LinearNormArguments{
        .x = matrix(dtype), .weight = matrix(dtype, 1024), .output = matrix(dtype)});
  });
}

TEST(LeftOutDType, LinearNormBackwardGoesUnfused) {
  expect_unfused_only_in_fp16([](DType dtype) {
    const LinearGradient linear{matrix(dtype), matrix(dtype, 1024)};
    return problem_of(LinearNormBackwardArguments{
        .linears = {&linear, 1}, .normalized = matrix(dtype), .grad_input = matrix(dtype)});
  });
}

TEST(LeftOutDType, NormLinearGoesUnfused) {
  expect_unfused_only_in_fp16([](DType dtype) {
    const Linear linear{.weight = matrix(dtype, 1024), .output = matrix(dtype)};
    return problem_of(NormLinearArguments{.x = matrix(dtype), .linears = {&linear, 1}});
  });
}

TEST(LeftOutDType, ActivationBackwardGoesUnfused) {
  expect_unfused_only_in_fp16([](DType dtype) {
    return problem_of(LinearActivationBackwardArguments{
        .down = {matrix(dtype), matrix(dtype, 1024)}, .up = {matrix(dtype), matrix(dtype)}});
  });
}

TEST(LeftOutDType, APreferenceForOurPlainGemmGetsCublas) {
  const NormLinearProblem problem{
      .m = 4096, .k = 1024, .widths = {1024}, .skips_norm = true, .dtype = DType::kFloat16};
  const PlanRequest request{.path = Path::kUnfused, .tile_rows = 128};
  EXPECT_GT(choose(problem, kH200, request).plan.ctas, 0);
  EXPECT_EQ(choose(problem, kOnlyBFloat16, request).plan.ctas, 0);
}

TEST(LeftOutDType, AttentionIsRefused) {
  const Heads heads{nullptr, DType::kFloat16, 2, 64, 4, 128};
  const FlashNormAttentionArguments arguments{.inputs = {heads, heads, heads}, .output = heads};
  EXPECT_GT(plan_of(arguments).ctas, 0);
  expect_unsupported(kDTypeLeftOut, arguments, kOnlyBFloat16);
}

}  // namespace
}  // namespace freenorm::detail
