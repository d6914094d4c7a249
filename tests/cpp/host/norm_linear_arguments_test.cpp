// Invalid arguments of norm_linear and fold are named, and valid ones are reduced to a problem.
#include <gtest/gtest.h>

#include <bit>
#include <functional>
#include <utility>
#include <vector>

#include "device/linear_table.h"
#include "host/norm_linear/operation.h"
#include "imagined_operands.h"

namespace freenorm::detail {
namespace {

Matrix terms(std::int64_t n) { return matrix(kFoldedTerms, n, DType::kFloat32); }

Linear linear(std::int64_t n, DType dtype = DType::kBFloat16) {
  return {.weight = matrix(n, 16, dtype), .output = matrix(5, n, dtype)};
}

// Arguments that own their linears.
struct Call : NormLinearArguments {
  std::vector<Linear> layers{linear(24), linear(8)};

  void fold() {
    for (Linear& layer : layers) {
      layer.terms = terms(layer.weight.rows);
    }
  }

  void save_preactivations() {
    activation = Activation::kGelu;
    for (Linear& layer : layers) {
      layer.preactivation = layer.output;
    }
  }

  void skip_norm() { skips_norm = true; }
};

using Change = std::function<void(Call&)>;

Change after(void (Call::*preparation)(), const Change& change) {
  return [preparation, change](Call& c) {
    (c.*preparation)();
    change(c);
  };
}

NormLinearProblem validated_problem(const Change& change, Purpose purpose = Purpose::kRun) {
  Call call;
  call.x = matrix(5, 16);
  change(call);
  call.linears = call.layers;
  validate(call, purpose);
  return problem_of(call);
}

FoldArguments fold_arguments() {
  return {.norm = {.weight = vector(16), .bias = vector(16)},
          .weight = matrix(24, 16),
          .bias = vector(24),
          .folded_weight = matrix(24, 16),
          .terms = terms(24)};
}

void expect_named(const Mistakes<Call>& mistakes) {
  expect_complaints([](const Change& change) { validated_problem(change); }, mistakes);
}

TEST(ValidateNormLinear, NamesTheArgumentAtFault) {
  expect_named({
      {"x has null data", [](Call& c) { c.x.data = nullptr; }},
      {"x has strides", [](Call& c) { c.x.column_stride = 2; }},
      {"norm.weight has size 24", [](Call& c) { c.norm.weight = vector(24); }},
      {"norm.eps is -1", [](Call& c) { c.norm.eps = -1; }},
      {"activation is 99",
       [](Call& c) { c.activation = std::bit_cast<Activation>(std::uint8_t{99}); }},
      {"linears is empty", [](Call& c) { c.layers.clear(); }},
      {"linears[0].weight is fp32", [](Call& c) { c.layers[0] = linear(8, DType::kFloat32); }},
      {"linears[1].weight is fp16", [](Call& c) { c.layers[1] = linear(8, DType::kFloat16); }},
      {"linears[1].weight has shape [8, 8]", [](Call& c) { c.layers[1].weight.columns = 8; }},
      {"linears[1].weight has strides", [](Call& c) { c.layers[1].weight.row_stride = 0; }},
      {"linears[1].bias has size 24", [](Call& c) { c.layers[1].bias = vector(24); }},
      {"linears[0].output has shape", [](Call& c) { c.layers[0].output.rows = 6; }},
      {"linears[1].output has null data", [](Call& c) { c.layers[1].output.data = nullptr; }},
      {"linears[1].output is fp32", [](Call& c) { c.layers[1].output.dtype = DType::kFloat32; }},
  });
}

TEST(ValidateNormLinear, FoldedLinearsComeTogetherAndWithNoOtherParameters) {
  const auto folded = std::bind_front(after, &Call::fold);
  expect_named({
      {"linears[1].terms is present", [](Call& c) { c.layers[1].terms = terms(8); }},
      {"linears[1].terms is absent", [](Call& c) { c.layers[0].terms = terms(24); }},
      {"linears[1].terms has shape", folded([](Call& c) { c.layers[1].terms = terms(24); })},
      {"linears[1].terms is bf16",
       folded([](Call& c) { c.layers[1].terms = matrix(kFoldedTerms, 8); })},
      {"linears[0].bias is present", folded([](Call& c) { c.layers[0].bias = vector(24); })},
      {"norm has a weight or a bias", folded([](Call& c) { c.norm.weight = vector(16); })},
      {"norm has a weight or a bias", folded([](Call& c) { c.norm.bias = vector(16); })},
  });
}

TEST(ValidateNormLinear, PreactivationsComeTogetherAndWithAnActivation) {
  const auto saved = std::bind_front(after, &Call::save_preactivations);
  expect_named({
      {"linears[1].preactivation is present",
       saved([](Call& c) { c.layers[0].preactivation.reset(); })},
      {"linears[1].preactivation is absent",
       saved([](Call& c) { c.layers[1].preactivation.reset(); })},
      {"linears[1].preactivation has shape",
       saved([](Call& c) { c.layers[1].preactivation = matrix(5, 24); })},
      {"linears[1].preactivation is fp32",
       saved([](Call& c) { c.layers[1].preactivation = matrix(5, 8, DType::kFloat32); })},
      {"linears[0].preactivation is present",
       saved([](Call& c) { c.activation = Activation::kNone; })},
  });
}

TEST(ValidateNormLinear, SkippingTheNormLeavesNoAffineAndNoRounding) {
  const auto skipping = std::bind_front(after, &Call::skip_norm);
  expect_named({
      {"skips_norm is set", skipping([](Call& c) { c.norm.weight = vector(16); })},
      {"skips_norm is set", skipping([](Call& c) { c.norm.bias = vector(16); })},
      {"skips_norm is set", skipping(&Call::fold)},
      {"x is fp32", skipping([](Call& c) { c.x.dtype = DType::kFloat32; })},
      {"linears is empty", skipping([](Call& c) { c.layers.clear(); })},
  });
}

TEST(ValidateNormLinear, PlanningNeedsNoData) {
  EXPECT_NO_THROW(
      validated_problem([](Call& c) { c.layers[1].output.data = nullptr; }, Purpose::kPlan));
}

TEST(ValidateFold, NamesTheArgumentAtFault) {
  using Fold = FoldArguments;
  const Mistakes<Fold> mistakes{
      {"weight is fp32", [](Fold& f) { f.weight.dtype = DType::kFloat32; }},
      {"weight has null data", [](Fold& f) { f.weight.data = nullptr; }},
      {"norm.bias has size 24", [](Fold& f) { f.norm.bias = vector(24); }},
      {"bias has size 16", [](Fold& f) { f.bias = vector(16); }},
      {"folded_weight has shape", [](Fold& f) { f.folded_weight.rows = 8; }},
      {"folded_weight is fp16", [](Fold& f) { f.folded_weight.dtype = DType::kFloat16; }},
      {"folded_weight has strides", [](Fold& f) { f.folded_weight = matrix(16, 24).transposed(); }},
      {"folded_weight.transposed() has strides",
       [](Fold& f) { f.weight = matrix(16, 24).transposed(); }},
      {"terms has shape", [](Fold& f) { f.terms.rows = 1; }},
      {"terms is bf16", [](Fold& f) { f.terms.dtype = DType::kBFloat16; }},
  };
  const auto validate_changed = [](const auto& change) {
    Fold arguments = fold_arguments();
    change(arguments);
    validate(arguments);
  };
  expect_complaints(validate_changed, mistakes);
}

TEST(FoldProblem, TakesEitherLayoutButOnlyAlignedMemory) {
  FoldArguments arguments = fold_arguments();
  EXPECT_STREQ(why_fold_unsupported(arguments), nullptr);
  arguments.weight = arguments.folded_weight = matrix(16, 24).transposed();
  EXPECT_NO_THROW(validate(arguments));
  EXPECT_STREQ(why_fold_unsupported(arguments), nullptr);
  arguments.folded_weight.data = &memory[2];
  EXPECT_STRNE(why_fold_unsupported(arguments), nullptr);
  arguments = fold_arguments();
  arguments.norm.weight = misaligned_vector(16);
  EXPECT_STRNE(why_fold_unsupported(arguments), nullptr);
}

TEST(NormLinearProblem, IgnoresLinearsWithoutOutputs) {
  const NormLinearProblem problem = validated_problem([](Call& c) {
    c.layers[0] = linear(0);
    c.layers[1].weight = matrix(16, 8).transposed();
  });
  EXPECT_EQ(problem.widths, std::vector<std::int64_t>{8});
  EXPECT_TRUE(problem.weights_transposed);
  EXPECT_STREQ(problem.unsupported_reason, nullptr);
}

TEST(NormLinearProblem, AwkwardLinearsAreUnsupportedByEveryKernel) {
  EXPECT_STREQ(validated_problem([](Call& c) {
                 c.layers.assign(kMaxLinears, linear(8));
               }).unsupported_reason,
               nullptr);
  const std::vector<Change> changes{
      [](Call& c) { c.layers.assign(kMaxLinears + 1, linear(8)); },
      [](Call& c) { c.layers[1] = linear(kMaxExtent); },
      [](Call& c) { c.layers[1] = linear(7); },
      [](Call& c) { c.layers[1].weight = matrix(16, 8).transposed(); },
      [](Call& c) { c.layers[1].weight.data = &memory[2]; },
      [](Call& c) { c.layers[1].output.row_stride = 12; },
      [](Call& c) { c.layers[1].bias = misaligned_vector(8); },
      after(&Call::save_preactivations,
            [](Call& c) { c.layers[1].preactivation->row_stride = 12; }),
  };
  for (const Change& change : changes) {
    EXPECT_STRNE(validated_problem(change).unsupported_reason, nullptr);
    EXPECT_STREQ(validated_problem(change).x_unsupported_reason, nullptr);
  }
}

TEST(NormLinearProblem, AnAwkwardInputIsUnsupportedOnlyUntilItIsNormalized) {
  const std::vector<Change> changes{
      [](Call& c) { c.x.dtype = DType::kFloat32; },
      [](Call& c) { c.x.dtype = DType::kFloat16; },
      [](Call& c) { c.x.row_stride = 20; },
      [](Call& c) { c.norm.weight = misaligned_vector(16); },
  };
  for (const Change& change : changes) {
    EXPECT_STREQ(validated_problem(change).unsupported_reason, nullptr);
    EXPECT_STRNE(validated_problem(change).x_unsupported_reason, nullptr);
  }
}

TEST(NormLinearProblem, ASkippedNormNeitherSubtractsAMeanNorRealignsTheInput) {
  const NormLinearProblem problem = validated_problem([](Call& c) {
    c.skip_norm();
    c.norm.kind = NormKind::kLayer;
    c.x.row_stride = 20;
  });
  EXPECT_TRUE(problem.skips_norm);
  EXPECT_FALSE(problem.subtracts_mean);
  EXPECT_FALSE(problem.needs_fold);
  EXPECT_STRNE(problem.unsupported_reason, nullptr);
}

TEST(NormLinearProblem, AMeanOrAnAffineNeedsAFoldUnlessOneIsGiven) {
  const auto needs_fold = [](const Change& change) { return validated_problem(change).needs_fold; };
  EXPECT_FALSE(needs_fold([](Call&) {}));
  EXPECT_FALSE(needs_fold([](Call& c) { c.layers[0].bias = vector(24); }));
  EXPECT_TRUE(needs_fold([](Call& c) { c.norm.weight = vector(16); }));
  EXPECT_TRUE(needs_fold([](Call& c) { c.norm.bias = vector(16); }));
  EXPECT_TRUE(needs_fold([](Call& c) { c.norm.kind = NormKind::kLayer; }));
  EXPECT_FALSE(needs_fold([](Call& c) {
    c.norm.kind = NormKind::kLayer;
    c.fold();
  }));
}

TEST(NormLinearProblem, ASecondPassDoesWhatCublasCannot) {
  const std::vector<std::pair<SecondPass, Change>> cases{
      {SecondPass::kNone, [](Call&) {}},
      {SecondPass::kNone, [](Call& c) { c.layers[1].bias = vector(8); }},
      {SecondPass::kInPlace, &Call::save_preactivations},
      {SecondPass::kInPlace, [](Call& c) { c.activation = Activation::kSilu; }},
      {SecondPass::kFromFp32, [](Call& c) { c.layers[1].bias = vector(8, DType::kFloat32); }},
      {SecondPass::kFromFp32, [](Call& c) { c.layers[1].bias = misaligned_vector(8); }},
      {SecondPass::kFromFp32, [](Call& c) { c.fold(); }},
  };
  for (const auto& [expected, change] : cases) {
    EXPECT_EQ(validated_problem(change).second_pass, expected);
  }
}

}  // namespace
}  // namespace freenorm::detail
