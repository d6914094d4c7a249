// Invalid arguments are named, and awkward ones are kept from the fused kernels.
#include <gtest/gtest.h>

#include <cmath>
#include <functional>
#include <vector>

#include "host/linear_norm/operation.h"
#include "host/normalize/operation.h"
#include "host/product/operation.h"
#include "host/runtime/errors.h"
#include "imagined_operands.h"

namespace freenorm::detail {
namespace {

using Arguments = LinearNormArguments;
using Change = std::function<void(Arguments&)>;

Arguments changed(const Change& change) {
  const ConstVector parameter = vector(24, DType::kFloat32);
  Arguments arguments{.x = matrix(5, 16),
                      .weight = matrix(24, 16),
                      .bias = parameter,
                      .norm = {.weight = parameter, .bias = parameter},
                      .residual = matrix(5, 24),
                      .post_residual = matrix(5, 24),
                      .output = matrix(5, 24),
                      .sum = matrix(5, 24),
                      .normalized = matrix(5, 24),
                      .rstd = vector(5, DType::kFloat32)};
  change(arguments);
  return arguments;
}

Status validated(const Change& change, Purpose purpose = Purpose::kRun) {
  return status_of([&] { validate(changed(change), purpose); });
}

TEST(Validate, NamesTheArgumentAtFault) {
  const Mistakes<Arguments> mistakes{
      {"x is fp32", [](Arguments& a) { a.x.dtype = DType::kFloat32; }},
      {"x has null data", [](Arguments& a) { a.x.data = nullptr; }},
      {"x starts at", [](Arguments& a) { a.x.data = &memory[1]; }},
      {"x has strides", [](Arguments& a) { a.x.column_stride = 2; }},
      {"x has shape [-1, 16]", [](Arguments& a) { a.x.rows = -1; }},
      {"x has shape", [](Arguments& a) { a.x.rows = kMaxExtent + 1; }},
      {"weight has shape [24, 8]", [](Arguments& a) { a.weight.columns = 8; }},
      {"weight has strides", [](Arguments& a) { a.weight.row_stride = 0; }},
      {"weight is fp16", [](Arguments& a) { a.weight.dtype = DType::kFloat16; }},
      {"bias has size 3", [](Arguments& a) { a.bias->size = 3; }},
      {"norm.weight has null data", [](Arguments& a) { a.norm.weight->data = nullptr; }},
      {"norm.bias has size", [](Arguments& a) { a.norm.bias->size = 0; }},
      {"norm.eps is -1", [](Arguments& a) { a.norm.eps = -1; }},
      {"norm.eps is nan", [](Arguments& a) { a.norm.eps = NAN; }},
      {"residual has shape", [](Arguments& a) { a.residual->rows = 1; }},
      {"post_residual has shape", [](Arguments& a) { a.post_residual->columns = 8; }},
      {"output is fp16", [](Arguments& a) { a.output.dtype = DType::kFloat16; }},
      {"output has strides", [](Arguments& a) { a.output.row_stride = 16; }},
      {"sum has shape", [](Arguments& a) { a.sum->rows = 6; }},
      {"sum_copy has shape [5, 16]", [](Arguments& a) { a.sum_copy = matrix(5, 16); }},
      {"normalized has shape [5, 16]", [](Arguments& a) { a.normalized = matrix(5, 16); }},
      {"rstd has size 24", [](Arguments& a) { a.rstd = vector(24, DType::kFloat32); }},
      {"rstd is bf16", [](Arguments& a) { a.rstd = vector(5); }},
  };
  expect_complaints([](const Change& change) { validate(changed(change), Purpose::kRun); },
                    mistakes);
}

TEST(ValidateNormalize, NamesTheOutputForTheBackwardPassThatIsAtFault) {
  using Normalize = NormalizeArguments;
  const Mistakes<Normalize> mistakes{
      {"normalized has strides", [](Normalize& a) { a.normalized = matrix(24, 5).transposed(); }},
      {"mean has size 24", [](Normalize& a) { a.mean = vector(24, DType::kFloat32); }},
      {"mean is fp16", [](Normalize& a) { a.mean = vector(5, DType::kFloat16); }},
      {"rstd has null data", [](Normalize& a) { a.rstd = Vector{nullptr, DType::kFloat32, 5}; }},
      {"rstd is bf16", [](Normalize& a) { a.rstd = vector(5); }},
  };
  const auto validate_changed = [](const auto& change) {
    Normalize arguments{.x = matrix(5, 24), .output = matrix(5, 24)};
    change(arguments);
    validate(arguments);
  };
  expect_complaints(validate_changed, mistakes);
}

TEST(Validate, PlanningNeedsNoData) {
  EXPECT_TRUE(validated([](Arguments& a) { a.output.data = nullptr; }, Purpose::kPlan).ok());
}

TEST(Validate, TheWorkspaceMustBeLargeEnoughAndAligned) {
  const auto accepts = [](Workspace workspace, std::size_t needed) {
    return status_of([&] { validate(workspace, needed); }).ok();
  };
  EXPECT_TRUE(accepts({}, 0));
  EXPECT_TRUE(accepts({memory.data(), 32}, 32));
  EXPECT_FALSE(accepts({memory.data(), 31}, 32));
  EXPECT_FALSE(accepts({&memory[16], 16}, 16));
  EXPECT_FALSE(accepts({nullptr, 32}, 32));
}

TEST(LinearNormProblem, FusesWhatTheCopyEngineCanRead) {
  const std::vector<Change> changes{
      [](Arguments&) {},
      [](Arguments& a) { a.weight = matrix(16, 24).transposed(); },
      [](Arguments& a) { a.x.row_stride = 1 << 30; },
      [](Arguments& a) { a.bias->data = &memory[4]; },
      [](Arguments& a) { a.residual->dtype = a.sum->dtype = DType::kFloat32; },
      [](Arguments& a) { a.sum_copy = matrix(5, 24); },
  };
  for (const Change& change : changes) {
    EXPECT_TRUE(validated(change).ok());
    EXPECT_STREQ(problem_of(changed(change)).unsupported_reason, nullptr);
  }
}

TEST(LinearNormProblem, LeavesOtherValidCallsUnfused) {
  const std::vector<Change> changes{
      [](Arguments& a) { a.x.columns = a.weight.columns = 7; },
      [](Arguments& a) { a.x.columns = a.weight.columns = 0; },
      [](Arguments& a) { a.weight.data = &memory[2]; },
      [](Arguments& a) { a.output.row_stride = 28; },
      [](Arguments& a) { a.residual->data = &memory[8]; },
      [](Arguments& a) { a.sum->dtype = DType::kFloat32; },
      [](Arguments& a) { a.post_residual->dtype = DType::kFloat32; },
      [](Arguments& a) { a.normalized = matrix(5, 24, DType::kFloat32); },
      [](Arguments& a) { a.sum_copy = matrix(5, 24, DType::kFloat32); },
      [](Arguments& a) { a.normalized->row_stride = 28; },
  };
  for (const Change& change : changes) {
    EXPECT_TRUE(validated(change).ok());
    EXPECT_STRNE(problem_of(changed(change)).unsupported_reason, nullptr);
  }
}

}  // namespace
}  // namespace freenorm::detail
