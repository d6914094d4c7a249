// Mistakes in a block's options of normalize and normalize_backward, and in dropout, are named.
#include <gtest/gtest.h>

#include "block_backward_arguments.h"
#include "host/normalize/operation.h"

namespace freenorm::detail {
namespace {

using Forward = NormalizeArguments;
using Backward = NormalizeBackwardArguments;

// `valid` passes, and each mistake in it does not.
template <class Arguments>
void expect_only_mistakes_fail(const Arguments& valid, const Mistakes<Arguments>& mistakes) {
  const auto validate_changed = [&](const std::function<void(Arguments&)>& change) {
    Arguments arguments = valid;
    change(arguments);
    if constexpr (std::is_same_v<Arguments, Forward>) {
      validate(arguments);
    } else {
      validate(arguments, Purpose::kRun);
    }
  };
  EXPECT_NO_THROW(validate_changed([](Arguments&) {}));
  expect_complaints(validate_changed, mistakes);
}

TEST(ValidateNormalizeBlock, TheForwardOptions) {
  expect_only_mistakes_fail<Forward>(
      {.x = matrix(6, 24),
       .output = matrix(6, 24),
       .branch = {.scale = matrix(3, 1)},
       .sample_affine = {.weight = matrix(3, 24), .bias = matrix(1, 24)}},
      {{"branch.scale has 4 rows", [](Forward& a) { a.branch.scale = matrix(4, 24); }},
       {"branch.dropout.seed", [](Forward& a) { a.branch.dropout.rate = 0.5F; }},
       {"branch_saves.rows", [](Forward& a) { a.branch_saves.rows = matrix(6, 8); }},
       {"sample_affine.bias has 2 rows", [](Forward& a) { a.sample_affine.bias = matrix(2, 24); }},
       {"sample_affine.weight is present", [](Forward& a) { a.skips_norm = true; }},
       {"output_copy", [](Forward& a) { a.output_copy = matrix(5, 24); }}});
}

TEST(ValidateNormalizeBlock, TheGradientsOfEachSample) {
  expect_only_mistakes_fail<Backward>(
      block_backward_arguments(3, 2, 24),
      {{"grad_output_copy", [](Backward& a) { a.grad_output_copy = matrix(6, 8); }},
       {"sample_affine.weight is present", [](Backward& a) { a.norm.weight = vector(24); }},
       {"grad_sample_weight is present", [](Backward& a) { a.grad_norm_weight = vector(24); }},
       {"grad_sample_bias is present", [](Backward& a) { a.grad_norm_bias = vector(24); }},
       {"grad_sample_weight has 1 rows", [](Backward& a) { a.grad_sample_weight->rows = 1; }},
       {"grad_sample_bias has 2 rows", [](Backward& a) { a.grad_sample_bias->rows = 2; }},
       {"grad_sample_bias has shape", [](Backward& a) { a.grad_sample_bias = matrix(3, 1); }},
       {"branch.grad_scale has shape", [](Backward& a) { a.branch.grad_scale = matrix(3, 1); }},
       {"branch.grad_scale is present", [](Backward& a) { a.branch.branch.scale.reset(); }},
       {"branch.rows is absent", [](Backward& a) { a.branch.rows.reset(); }},
       {"branch.grad_term", [](Backward& a) { a.branch.grad_term->data = nullptr; }},
       {"branch.dropout.rate", [](Backward& a) { a.branch.branch.dropout.rate = 2; }},
       {"branch.grad_norm_weight is present",
        [](Backward& a) { a.branch.grad_norm_weight = vector(24); }}});
}

TEST(ValidateNormalizeBlock, TheGradientsOfABranchsNorm) {
  Backward valid = block_backward_arguments(3, 2, 24);
  valid.branch.grad_scale.reset();
  add_branch_norm(valid);
  expect_only_mistakes_fail<Backward>(
      valid, {{"branch.rows is absent", [](Backward& a) { a.branch.rows.reset(); }},
              {"branch.rows has shape", [](Backward& a) { a.branch.rows->rows = 3; }},
              {"branch.rstd is absent", [](Backward& a) { a.branch.rstd.reset(); }},
              {"branch.rstd is bf16", [](Backward& a) { a.branch.rstd = vector(6); }},
              {"branch.rstd is present", [](Backward& a) { a.branch.branch.norm.reset(); }},
              {"branch.norm.weight", [](Backward& a) { a.branch.branch.norm->weight = vector(8); }},
              {"branch.grad_norm_bias", [](Backward& a) { a.branch.grad_norm_bias = vector(8); }}});
}

TEST(ValidateNormalizeBlock, WithNoNormNothingOfANormIsAllowed) {
  expect_only_mistakes_fail<Backward>(
      {.grad_output = matrix(6, 24),
       .grad_bias = vector(24),
       .branch = {.grad_term = matrix(6, 24)},
       .skips_norm = true},
      {{"x is present", [](Backward& a) { a.x = matrix(6, 24); }},
       {"rstd is present", [](Backward& a) { a.rstd = vector(6, DType::kFloat32); }},
       {"grad_sum is present", [](Backward& a) { a.grad_sum = matrix(6, 24); }},
       {"grad_norm_bias is present", [](Backward& a) { a.grad_norm_bias = vector(24); }},
       {"grad_output_copy is present", [](Backward& a) { a.grad_output_copy = matrix(6, 24); }},
       {"grad_sample_bias is present", [](Backward& a) { a.grad_sample_bias = matrix(3, 24); }},
       {"grad_input has shape", [](Backward& a) { a.grad_input = matrix(6, 8); }}});
}

TEST(ValidateNormalizeBlock, DropoutsFactors) {
  const auto message = [](const Dropout& dropout, const Matrix& factors) {
    return status_of([&] { validate(dropout, factors); }).message;
  };
  EXPECT_EQ(message({}, matrix(3, 5)), "");
  EXPECT_TRUE(message({.rate = NAN}, matrix(3, 5)).starts_with("dropout.rate"));
  EXPECT_TRUE(message({.rate = 0.5F}, matrix(3, 5)).starts_with("dropout.seed"));
  EXPECT_TRUE(message({}, matrix(3, 5).transposed()).starts_with("factors has strides"));
}

}  // namespace
}  // namespace freenorm::detail
