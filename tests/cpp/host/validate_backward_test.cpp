// Invalid arguments of the backward operations are named, and valid ones are reduced to a problem.
#include <gtest/gtest.h>

#include "backward_arguments.h"
#include "device/linear_table.h"
#include "host/activation_backward/operation.h"
#include "host/linear_norm/operation.h"
#include "host/normalize/operation.h"
#include "host/product/operation.h"

namespace freenorm::detail {
namespace {

using Normalize = NormalizeBackwardArguments;
using Fold = FoldBackwardArguments;

LinearGradient linear(std::int64_t k, DType dtype = DType::kBFloat16) {
  return {.grad_output = matrix(5, k, dtype), .weight = matrix(k, 24, dtype)};
}

// Arguments that own their linears.
struct Call : LinearNormBackwardArguments {
  std::vector<LinearGradient> layers{linear(16), linear(8)};
};

using Change = std::function<void(Call&)>;

LinearNormProblem validated_problem(const Change& change, Purpose purpose = Purpose::kRun) {
  Call call;
  call.normalized = matrix(5, 24);
  call.rstd = vector(5, DType::kFloat32);
  call.grad_sum = call.grad_input = matrix(5, 24);
  change(call);
  call.linears = call.layers;
  validate(call, purpose);
  return problem_of(call);
}

void validate_call(const Change& change) { validated_problem(change); }

void validate_normalize(const std::function<void(Normalize&)>& change) {
  Normalize arguments = normalize_backward_arguments(5, 24);
  change(arguments);
  validate(arguments, Purpose::kRun);
}

void validate_fold(const std::function<void(Fold&)>& change) {
  Fold arguments = fold_backward_arguments(16, 24);
  change(arguments);
  validate(arguments, Purpose::kRun);
}

TEST(ValidateLinearNormBackward, NamesTheArgumentAtFault) {
  const Mistakes<Call> mistakes{
      {"normalized has null data", [](Call& c) { c.normalized.data = nullptr; }},
      {"normalized has shape [-1, 24]", [](Call& c) { c.normalized.rows = -1; }},
      {"normalized has strides", [](Call& c) { c.normalized.column_stride = 2; }},
      {"rstd has size 24", [](Call& c) { c.rstd.size = 24; }},
      {"rstd is bf16", [](Call& c) { c.rstd = vector(5); }},
      {"rstd starts at", [](Call& c) { c.rstd.data = &memory[2]; }},
      {"norm.weight has size 16", [](Call& c) { c.norm.weight = vector(16); }},
      {"grad_sum has shape", [](Call& c) { c.grad_sum = matrix(5, 16); }},
      {"grad_input has null data", [](Call& c) { c.grad_input.data = nullptr; }},
      {"linears is empty", [](Call& c) { c.layers.clear(); }},
      {"linears[0].weight is fp32", [](Call& c) { c.layers[0] = linear(8, DType::kFloat32); }},
      {"linears[1].weight is fp16", [](Call& c) { c.layers[1] = linear(8, DType::kFloat16); }},
      {"linears[1].weight has shape [24, 8]; expected [24, 24] to match normalized",
       [](Call& c) { c.layers[1].weight = matrix(24, 8); }},
      {"linears[0].weight has strides", [](Call& c) { c.layers[0].weight.row_stride = 0; }},
      {"linears[1].grad_output has shape [5, 16]; expected [5, 8]",
       [](Call& c) { c.layers[1].grad_output = matrix(5, 16); }},
      {"linears[0].grad_output has strides",
       [](Call& c) { c.layers[0].grad_output = matrix(16, 5).transposed(); }},
      {"linears[1].grad_output is fp32",
       [](Call& c) { c.layers[1].grad_output.dtype = DType::kFloat32; }},
  };
  expect_complaints(validate_call, mistakes);
}

TEST(ValidateNormalizeBackward, NamesTheArgumentAtFault) {
  const Mistakes<Normalize> mistakes{
      {"x has shape", [](Normalize& a) { a.x.rows = kMaxExtent + 1; }},
      {"grad_output has shape [5, 16]", [](Normalize& a) { a.grad_output = matrix(5, 16); }},
      {"grad_output has strides", [](Normalize& a) { a.grad_output.row_stride = 0; }},
      {"norm.weight has size 5", [](Normalize& a) { a.norm.weight = vector(5); }},
      {"mean has size 24", [](Normalize& a) { a.mean = vector(24, DType::kFloat32); }},
      {"mean is bf16", [](Normalize& a) { a.mean = vector(5); }},
      {"rstd has null data", [](Normalize& a) { a.rstd.data = nullptr; }},
      {"rstd is fp16", [](Normalize& a) { a.rstd.dtype = DType::kFloat16; }},
      {"grad_sum has shape", [](Normalize& a) { a.grad_sum = matrix(1, 24); }},
      {"grad_input has strides", [](Normalize& a) { a.grad_input = matrix(24, 5).transposed(); }},
      {"grad_input_copy has shape", [](Normalize& a) { a.grad_input_copy = matrix(24, 5); }},
      {"grad_norm_weight has size 5", [](Normalize& a) { a.grad_norm_weight = vector(5); }},
      {"grad_norm_bias starts at", [](Normalize& a) { a.grad_norm_bias->data = &memory[2]; }},
      {"grad_bias has null data", [](Normalize& a) { a.grad_bias->data = nullptr; }},
  };
  expect_complaints(validate_normalize, mistakes);
}

TEST(ValidateNormalizeBackward, TakesAMeanOnlyWithTheInputOfALayerNorm) {
  const Mistakes<Normalize> mistakes{
      {"mean is absent", [](Normalize& a) { a.mean.reset(); }},
      {"mean is present", [](Normalize& a) { a.is_normalized = true; }},
      {"mean is present", [](Normalize& a) { a.norm.kind = NormKind::kRms; }},
  };
  expect_complaints(validate_normalize, mistakes);
  EXPECT_NO_THROW(validate_normalize([](Normalize&) {}));
  EXPECT_NO_THROW(validate_normalize([](Normalize& a) {
    a.mean.reset();
    a.is_normalized = true;
  }));
}

TEST(ValidateFoldBackward, NamesTheArgumentAtFault) {
  const Mistakes<Fold> mistakes{
      {"weight has strides", [](Fold& a) { a.weight = matrix(24, 16).transposed(); }},
      {"norm.bias has size 16", [](Fold& a) { a.norm.bias = vector(16); }},
      {"grad_folded has shape [24, 16]", [](Fold& a) { a.grad_folded = matrix(24, 16); }},
      {"grad_bias has size 24", [](Fold& a) { a.grad_bias = vector(24, DType::kFloat32); }},
      {"grad_bias is bf16", [](Fold& a) { a.grad_bias = vector(16); }},
      {"grad_weight has null data", [](Fold& a) { a.grad_weight->data = nullptr; }},
      {"grad_norm_weight has size 16", [](Fold& a) { a.grad_norm_weight = vector(16); }},
      {"grad_norm_bias has size 0", [](Fold& a) { a.grad_norm_bias = vector(0); }},
  };
  expect_complaints(validate_fold, mistakes);
}

TEST(ValidateFoldBackward, NeedsOnlyTheInputsOfWhatIsWanted) {
  const auto drop = [](auto&... operands) { (operands.reset(), ...); };
  const Mistakes<Fold> mistakes{
      {"grad_folded is absent", [&](Fold& a) { drop(a.grad_folded, a.grad_weight); }},
      {"grad_folded is absent", [&](Fold& a) { drop(a.grad_folded, a.grad_norm_weight); }},
      {"grad_bias is absent", [&](Fold& a) { drop(a.grad_bias, a.grad_weight); }},
      {"grad_bias is absent", [&](Fold& a) { drop(a.grad_bias, a.grad_norm_bias); }},
  };
  expect_complaints(validate_fold, mistakes);
  EXPECT_NO_THROW(
      validate_fold([&](Fold& a) { drop(a.grad_folded, a.grad_weight, a.grad_norm_weight); }));
  EXPECT_NO_THROW(
      validate_fold([&](Fold& a) { drop(a.grad_bias, a.grad_norm_bias, a.grad_weight); }));
  EXPECT_NO_THROW(
      validate_fold([&](Fold& a) { drop(a.grad_bias, a.grad_norm_bias, a.norm.bias); }));
}

TEST(ValidateBackward, PlanningNeedsNoData) {
  EXPECT_NO_THROW(validated_problem([](Call& c) { c.rstd.data = nullptr; }, Purpose::kPlan));
  Normalize normalize = normalize_backward_arguments(5, 24);
  Fold fold = fold_backward_arguments(16, 24);
  normalize.x.data = fold.weight.data = nullptr;
  EXPECT_NO_THROW(validate(normalize, Purpose::kPlan));
  EXPECT_NO_THROW(validate(fold, Purpose::kPlan));
}

TEST(BackwardProblem, IsAsLargeKAsAllItsLinears) {
  const LinearNormProblem problem =
      validated_problem([](Call& c) { c.layers.push_back(linear(40)); });
  EXPECT_EQ(problem.m, 5);
  EXPECT_EQ(problem.k, 16 + 8 + 40);
  EXPECT_EQ(problem.n, 24);
  EXPECT_TRUE(problem.is_backward);
}

TEST(BackwardProblem, CountsTheGainAndTheBytesBeyondAPlainGemm) {
  EXPECT_FALSE(validated_problem([](Call& c) { c.norm.bias = vector(24); }).has_gain);
  EXPECT_TRUE(validated_problem([](Call& c) { c.norm.weight = vector(24); }).has_gain);
  EXPECT_EQ(validated_problem([](Call& c) { c.grad_sum.reset(); }).addend_bytes, 2);
  const auto in_fp32 = [](Call& c) { c.grad_sum = c.grad_input = matrix(5, 24, DType::kFloat32); };
  EXPECT_EQ(validated_problem(in_fp32).addend_bytes, 2 + 4 + 2);
}

TEST(BackwardProblem, FusesWhatTheCopyEngineCanRead) {
  const std::vector<Change> changes{
      [](Call&) {},
      [](Call& c) { c.grad_sum.reset(); },
      [](Call& c) { c.grad_sum = c.grad_input = matrix(5, 24, DType::kFloat32); },
      [](Call& c) { c.normalized.row_stride = 1 << 30; },
      [](Call& c) { c.norm.weight = misaligned_vector(24); },
      [](Call& c) { c.layers.assign(kMaxLinears, linear(8)); },
      [](Call& c) { c.layers = {{matrix(5, 8), matrix(24, 8).transposed()}}; },
  };
  for (const Change& change : changes) {
    EXPECT_STREQ(validated_problem(change).unsupported_reason, nullptr);
  }
}

TEST(BackwardProblem, IgnoresLinearsWithoutOutputs) {
  const LinearNormProblem problem = validated_problem([](Call& c) {
    c.layers.assign(kMaxLinears + 1, linear(0));
    c.layers.front().grad_output.data = &memory[2];
    c.layers.push_back({matrix(5, 8), matrix(24, 8).transposed()});
  });
  EXPECT_EQ(problem.k, 8);
  EXPECT_STREQ(problem.unsupported_reason, nullptr);
}

TEST(BackwardProblem, SaysWhatKeepsAValidCallUnfused) {
  const Mistakes<Call> unsupported_reasons{
      {"nothing to multiply", [](Call& c) { c.layers = {linear(0), linear(0)}; }},
      {"multiples of 8", [](Call& c) { c.layers[1] = linear(7); }},
      {"up to 8 weights", [](Call& c) { c.layers.assign(kMaxLinears + 1, linear(8)); }},
      {"as many rows in all", [](Call& c) { c.layers[1] = linear(kMaxExtent); }},
      {"one layout", [](Call& c) { c.layers[1].weight = matrix(24, 8).transposed(); }},
      {"16 bytes", [](Call& c) { c.layers[1].weight.data = &memory[2]; }},
      {"16 bytes", [](Call& c) { c.layers[1].grad_output.row_stride = 12; }},
      {"16 bytes", [](Call& c) { c.normalized.data = &memory[8]; }},
      {"16 bytes", [](Call& c) { c.grad_sum->row_stride = 28; }},
      {"16 bytes", [](Call& c) { c.grad_input.data = &memory[2]; }},
      {"normalized in the weight's dtype", [](Call& c) { c.normalized.dtype = DType::kFloat32; }},
      {"grad_sum and the result", [](Call& c) { c.grad_input.dtype = DType::kFloat32; }},
      {"grad_sum and the result", [](Call& c) { c.grad_sum = matrix(5, 24, DType::kFloat32); }},
      {"grad_sum and the result",
       [](Call& c) { c.grad_sum = c.grad_input = matrix(5, 24, DType::kFloat16); }},
  };
  for (const auto& [words, change] : unsupported_reasons) {
    EXPECT_PRED_FORMAT2(testing::IsSubstring, words, validated_problem(change).unsupported_reason);
  }
}

}  // namespace
}  // namespace freenorm::detail
