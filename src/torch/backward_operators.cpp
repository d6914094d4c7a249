// The CUDA kernels of the operators that python/freenorm/_reference/backward.py declares.
#include "host/activation_backward/operation.h"
#include "host/linear_norm/operation.h"
#include "host/normalize/operation.h"
#include "host/product/operation.h"
#include "norm/branch_params.h"
#include "torch/binding.h"
#include "torch/stages.h"

namespace freenorm::detail {
namespace {

struct SavedRows {
  Tensor values;
  OptionalTensor mean;
  Tensor rstd;
  bool is_normalized{};
  FREENORM_FIELDS(values, mean, rstd, is_normalized)
};

struct SavedBranch {
  BranchStage stage;
  OptionalTensor rows;
  OptionalTensor rstd;
  FREENORM_FIELDS(stage, rows, rstd)
};

// With OptionalType these ask for the gradients, and with OptionalTensor they are the gradients.
template <class T>
struct NormGrads {
  T input, residual, gain, shift, sums, scale, branch_gain, branch_shift;
  FREENORM_FIELDS(input, residual, gain, shift, sums, scale, branch_gain, branch_shift)
};

// Fills in the gradients that follow from the sum's, with or without a norm after that sum.
void lower_sum(const SavedBranch& saved, const NormGrads<OptionalType>& dtypes, Call& call,
               NormGrads<OptionalTensor>& grads, NormalizeBackwardArguments& arguments) {
  const std::int64_t n = arguments.grad_output.columns;
  const std::optional<Matrix> grad_term = call.result(grads.input, n, dtypes.input);
  const std::optional<Matrix> grad_residual = call.result(grads.residual, n, dtypes.residual);
  const Branch branch = saved.stage.lowered(call);
  arguments.grad_bias = call.vector_result(grads.sums, n, dtypes.sums);
  if (!is_present(branch)) {
    arguments.grad_input = grad_term;
    arguments.grad_input_copy = grad_residual;
    return;
  }
  arguments.grad_input = grad_residual;
  arguments.branch = {
      .branch = branch,
      .rows = call.matrix(saved.rows),
      .rstd = call.vector(saved.rstd),
      .grad_term = grad_term,
      .grad_scale = call.result_like(grads.scale, saved.stage.scale, dtypes.scale),
      .grad_norm_weight = call.vector_result(grads.branch_gain, n, dtypes.branch_gain),
      .grad_norm_bias = call.vector_result(grads.branch_shift, n, dtypes.branch_shift)};
}

struct SumBackward {
  Tensor grad;
  SavedBranch branch;
  NormGrads<OptionalType> dtypes;
  FREENORM_FIELDS(grad, branch, dtypes)
};

void sum_backward_operator(const SumBackward& in, Call& call, NormGrads<OptionalTensor>& grads) {
  NormalizeBackwardArguments arguments{.grad_output = call.matrix(in.grad), .skips_norm = true};
  lower_sum(in.branch, in.dtypes, call, grads, arguments);
  call.submit(arguments);
}

struct NormBackward {
  Tensor grad;
  OptionalTensor grad_copy;
  SavedRows rows;
  NormStage norm;
  OptionalTensor grad_sum;
  SavedBranch branch;
  NormGrads<OptionalType> dtypes;
  FREENORM_FIELDS(grad, grad_copy, rows, norm, grad_sum, branch, dtypes)
};

void norm_backward_operator(const NormBackward& in, Call& call, NormGrads<OptionalTensor>& grads) {
  NormalizeBackwardArguments arguments{
      .grad_output = call.matrix(in.grad),
      .x = call.matrix(in.rows.values),
      .is_normalized = in.rows.is_normalized,
      .mean = call.vector(in.rows.mean),
      .rstd = call.vector(in.rows.rstd),
      .norm = in.norm.without_bias(call),
      .grad_sum = call.matrix(in.grad_sum),
      .grad_output_copy = call.matrix(in.grad_copy),
      .sample_affine = {.weight = if_per_sample(call, in.norm.weight)}};
  const std::int64_t n = arguments.x.columns;
  if (is_per_sample(in.norm.weight)) {
    arguments.grad_sample_weight = call.result_like(grads.gain, in.norm.weight, in.dtypes.gain);
  } else {
    arguments.grad_norm_weight = call.vector_result(grads.gain, n, in.dtypes.gain);
  }
  if (is_per_sample(in.norm.bias)) {
    arguments.grad_sample_bias = call.result_like(grads.shift, in.norm.bias, in.dtypes.shift);
  } else {
    arguments.grad_norm_bias = call.vector_result(grads.shift, n, in.dtypes.shift);
  }
  lower_sum(in.branch, in.dtypes, call, grads, arguments);
  call.submit(arguments);
}

struct NormalizedRows {
  Tensor values;
  Tensor rstd;
  bool corrects_rounding{};
  FREENORM_FIELDS(values, rstd, corrects_rounding)
};

struct LinearNormBackward {
  NormalizedRows rows;
  Tensors grads;
  Tensors weights;
  NormStage norm;
  OptionalTensor grad_sum;
  ScalarType dtype{};
  Integers request;
  FREENORM_FIELDS(rows, grads, weights, norm, grad_sum, dtype, request)
};

void linear_norm_backward_operator(const LinearNormBackward& in, Call& call, Tensor& grad_input) {
  std::vector<LinearGradient> linears(in.weights.size());
  for (std::size_t i = 0; i < linears.size(); ++i) {
    linears[i] = {call.matrix(in.grads.at(i)), call.weight(in.weights[i])};
  }
  const ConstMatrix rows = call.matrix(in.rows.values);
  call.submit(
      LinearNormBackwardArguments{.linears = linears,
                                  .normalized = rows,
                                  .rstd = call.vector(in.rows.rstd),
                                  .norm = in.norm.without_bias(call),
                                  .grad_sum = call.matrix(in.grad_sum),
                                  .grad_input = call.result(grad_input, rows.columns, in.dtype),
                                  .request = request_of(in.request),
                                  .corrects_rounding = in.rows.corrects_rounding});
}

struct LinearActivationBackward {
  Tensor grad;
  Tensor weight;
  Tensors inputs;  // The up projection, and the gate if there is one.
  std::int64_t activation{};
  Integers request;
  OptionalType sums_dtype;
  FREENORM_FIELDS(grad, weight, inputs, activation, request, sums_dtype)
};

struct ProductGrads {
  Tensors grads;
  Tensors sums;
  FREENORM_FIELDS(grads, sums)
};

// Allocates the gradient of the next product, which has `n` columns, and any sums of it.
Projection add_projection(const ConstMatrix& preactivation, std::int64_t n, ScalarType dtype,
                          OptionalType sums_dtype, Call& call, ProductGrads& results) {
  Projection projection{preactivation, call.result(results.grads.emplace_back(), n, dtype)};
  if (sums_dtype) {
    projection.grad_bias = call.vector_result(results.sums.emplace_back(), n, *sums_dtype);
  }
  return projection;
}

void linear_activation_backward_operator(const LinearActivationBackward& in, Call& call,
                                         ProductGrads& results) {
  const std::int64_t n = in.weight.size(1);
  const auto gradient_of = [&](const Tensor& input) {
    return add_projection(call.matrix(input), n, input.scalar_type(), in.sums_dtype, call, results);
  };
  LinearActivationBackwardArguments arguments{
      .down = {call.matrix(in.grad), call.weight(in.weight)},
      .activation = activation_of(in.activation),
      .up = gradient_of(in.inputs.at(0)),
      .request = request_of(in.request)};
  if (in.inputs.size() > 1) {
    arguments.gate = gradient_of(in.inputs[1]);
  }
  call.submit(arguments);
}

struct ActivationBackwardInputs {
  Tensor grad;
  Tensors inputs;  // The up projection or a mask, and the gate if there is one.
  std::int64_t activation{};
  OptionalType sums_dtype;
  FREENORM_FIELDS(grad, inputs, activation, sums_dtype)
};

void activation_backward_operator(const ActivationBackwardInputs& in, Call& call,
                                  ProductGrads& results) {
  ActivationBackwardArguments arguments{.grad_output = call.matrix(in.grad),
                                        .activation = activation_of(in.activation)};
  const auto gradient_of = [&](const ConstMatrix& preactivation) {
    return add_projection(preactivation, arguments.grad_output.columns, in.grad.scalar_type(),
                          in.sums_dtype, call, results);
  };
  const Tensor& first = in.inputs.at(0);
  if (first.scalar_type() == ScalarType::Bool) {
    arguments.is_cut = call.mask(first);
  }
  arguments.up = gradient_of(arguments.is_cut ? ConstMatrix{} : call.matrix(first));
  if (in.inputs.size() > 1) {
    arguments.gate = gradient_of(call.matrix(in.inputs[1]));
  }
  call.submit(arguments);
}

template <class T>
struct FoldGrads {
  T weight, gain, shift;
  FREENORM_FIELDS(weight, gain, shift)
};

struct FoldBackward {
  Tensor weight;
  OptionalTensor grad_folded;
  OptionalTensor grad_bias;
  NormStage norm;
  FoldGrads<OptionalType> dtypes;
  FREENORM_FIELDS(weight, grad_folded, grad_bias, norm, dtypes)
};

void fold_backward_operator(const FoldBackward& in, Call& call, FoldGrads<OptionalTensor>& grads) {
  const ConstMatrix weight = call.matrix(in.weight);
  const std::int64_t k = weight.columns;
  call.submit(
      FoldBackwardArguments{.norm = in.norm.lowered(call),
                            .weight = weight,
                            .grad_folded = call.matrix(in.grad_folded),
                            .grad_bias = call.vector(in.grad_bias),
                            .grad_weight = call.result(grads.weight, k, in.dtypes.weight),
                            .grad_norm_weight = call.vector_result(grads.gain, k, in.dtypes.gain),
                            .grad_norm_bias = call.vector_result(grads.shift, k, in.dtypes.shift)});
}

struct Product {
  Tensor left;
  Tensor right;
  ScalarType dtype{};
  FREENORM_FIELDS(left, right, dtype)
};

void product_operator(const Product& in, Call& call, Tensor& output) {
  call.submit(ProductArguments{call.weight(in.left), call.weight(in.right),
                               call.result(output, in.right.size(1), in.dtype)});
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(freenorm, CUDA, library) {
  Binding<&norm_backward_operator>::bind(library, "norm_backward");
  Binding<&sum_backward_operator>::bind(library, "sum_backward");
  Binding<&linear_norm_backward_operator>::bind_with_planner(library, "linear_norm_backward");
  Binding<&linear_activation_backward_operator>::bind_with_planner(library,
                                                                   "linear_activation_backward");
  Binding<&activation_backward_operator>::bind(library, "activation_backward");
  Binding<&fold_backward_operator>::bind(library, "fold_backward");
  Binding<&product_operator>::bind(library, "product");
}

}  // namespace freenorm::detail
