// The CUDA kernels of the operators that python/freenorm/_reference/forward.py declares.
#include <algorithm>

#include "host/linear_norm/operation.h"
#include "host/norm_linear/operation.h"
#include "torch/binding.h"
#include "torch/stages.h"

namespace freenorm::detail {
namespace {

struct NormSaves {
  bool statistics{};
  OptionalType rows_dtype;
  bool is_normalized{};
  OptionalType branch_dtype;
  FREENORM_FIELDS(statistics, rows_dtype, is_normalized, branch_dtype)
};

struct NormResults {
  Tensor output;
  OptionalTensor sum;
  OptionalTensor output_copy;
  OptionalTensor rows;
  OptionalTensor mean;
  OptionalTensor rstd;
  OptionalTensor branch_rows;
  OptionalTensor branch_rstd;
  FREENORM_FIELDS(output, sum, output_copy, rows, mean, rstd, branch_rows, branch_rstd)
};

// Fills in what NormalizeArguments and LinearNormArguments share.
void lower_add_norm(const AddNormStage& stage, const NormSaves& saves, std::int64_t width,
                    Call& call, NormResults& results, auto& arguments) {
  const bool saves_mean = saves.statistics && stage.norm.subtracts_mean && !saves.is_normalized;
  arguments.norm = stage.norm.lowered(call);
  arguments.residual = call.matrix(stage.residual);
  arguments.output = call.result(results.output, width, stage.output_dtype);
  arguments.sum = call.result(results.sum, width, stage.sum_dtype);
  arguments.normalized = call.result(results.rows, width, saves.rows_dtype);
  arguments.mean = call.statistic(results.mean, saves_mean);
  arguments.rstd = call.statistic(results.rstd, saves.statistics);
  arguments.branch = stage.branch.lowered(call);
  arguments.branch_saves = {
      .rows = call.result(results.branch_rows, width, saves.branch_dtype),
      .rstd = call.statistic(results.branch_rstd, saves.branch_dtype && arguments.branch.norm)};
  arguments.sample_affine = stage.norm.sample_affine(call);
  arguments.output_copy = call.result(results.output_copy, width, stage.copy_dtype);
  arguments.skips_norm = !stage.norm.is_present;
}

void norm_operator(const ForwardArguments<AddNormStage, NormSaves>& in, Call& call,
                   NormResults& results) {
  require(!in.link.post_residual, "a norm without a GEMM takes no post_residual");
  require(in.saves.is_normalized || !in.saves.rows_dtype, "a norm without a GEMM copies no sum");
  NormalizeArguments arguments{.x = call.matrix(in.x)};
  lower_add_norm(in.link, in.saves, arguments.x.columns, call, results, arguments);
  raise_unless_ok(normalize(arguments, call.stream()));
}

struct LinearNormLink {
  LinearsStage linears;
  AddNormStage tail;
  FREENORM_FIELDS(linears, tail)
};

void linear_norm_operator(const ForwardArguments<LinearNormLink, NormSaves>& in, Call& call,
                          NormResults& results) {
  LinearNormArguments arguments{.x = call.matrix(in.x),
                                .weight = call.weight(in.link.linears.weights.at(0)),
                                .bias = in.link.linears.bias(call, 0),
                                .post_residual = call.matrix(in.link.tail.post_residual),
                                .request = request_of(in.request)};
  lower_add_norm(in.link.tail, in.saves, arguments.weight.rows, call, results, arguments);
  if (!in.saves.is_normalized) {
    arguments.sum_copy = std::exchange(arguments.normalized, std::nullopt);
  }
  call.submit(arguments);
}

struct NormLinearLink {
  LinearsStage linears;
  Tensors terms;
  NormStage norm;
  std::int64_t activation{};
  bool is_gated{};
  OptionalTensor residual;
  OptionalType sum_dtype;
  FREENORM_FIELDS(linears, terms, norm, activation, is_gated, residual, sum_dtype)
};

void norm_linear_operator(const ForwardArguments<NormLinearLink, bool>& in, Call& call,
                          LinearResults& results) {
  const NormLinearLink& link = in.link;
  require(!is_per_sample(link.norm.weight) && !is_per_sample(link.norm.bias),
          "a norm before a GEMM takes no affine for each sample");
  const ScalarType dtype = link.sum_dtype.value_or(link.linears.weights.at(0).scalar_type());
  std::vector<Linear> linears(link.linears.weights.size());
  for (std::size_t i = 0; i < linears.size(); ++i) {
    Linear& linear = linears[i];
    linear.weight = call.weight(link.linears.weights[i]);
    linear.bias = link.linears.bias(call, i);
    if (!link.terms.empty()) {
      linear.terms = call.matrix(link.terms.at(i));
    }
    if (!link.is_gated || i == 1) {
      linear.output = call.result(results.outputs.emplace_back(), linear.weight.rows, dtype);
    }
    if (in.saves) {
      Tensor& saved = results.preactivations.emplace_back();
      linear.preactivation = call.result(saved, linear.weight.rows, dtype);
    }
  }
  if (link.is_gated) {  // The core takes the gate first.
    std::ranges::reverse(linears);
  }
  call.submit(NormLinearArguments{.x = call.matrix(in.x),
                                  .norm = link.norm.lowered(call),
                                  .linears = linears,
                                  .activation = activation_of(link.activation),
                                  .request = request_of(in.request),
                                  .skips_norm = !link.norm.is_present,
                                  .is_gated = link.is_gated,
                                  .residual = call.matrix(link.residual)});
}

struct DropoutFactors {
  Tensor like;
  DropoutStage dropout;
  FREENORM_FIELDS(like, dropout)
};

void dropout_factors_operator(const DropoutFactors& in, Call& call, Tensor& factors) {
  const Matrix result = call.result(factors, in.like.sizes().back(), in.like.scalar_type());
  raise_unless_ok(dropout_factors(in.dropout.lowered(call), result, call.stream()));
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(freenorm, CUDA, library) {
  Binding<&norm_operator>::bind(library, "norm");
  Binding<&linear_norm_operator>::bind_with_planner(library, "linear_norm");
  Binding<&norm_linear_operator>::bind_with_planner(library, "norm_linear");
  Binding<&dropout_factors_operator>::bind(library, "dropout_factors");
}

}  // namespace freenorm::detail
