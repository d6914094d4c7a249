// The CUDA kernels of the backward operators. See operators.cpp.
#include <torch/csrc/stable/library.h>

#include "torch/call.h"

namespace freenorm::detail {
namespace {

constexpr CoreOperation<LinearNormBackwardArguments> kLinearNormBackward{plan_linear_norm_backward,
                                                                         linear_norm_backward};
constexpr CoreOperation<NormalizeBackwardArguments> kNormalizeBackward{plan_normalize_backward,
                                                                       normalize_backward};
constexpr CoreOperation<LinearActivationBackwardArguments> kLinearActivationBackward{
    plan_linear_activation_backward, linear_activation_backward};
constexpr CoreOperation<FoldBackwardArguments> kFoldBackward{plan_fold_backward, fold_backward};
constexpr CoreOperation<ProductArguments> kProduct{plan_product, product};

template <Purpose kPurpose>
auto linear_norm_backward_operator(const Tensors& grads, const Tensors& weights,
                                   const Tensor& normalized, const Tensor& rstd,
                                   const OptionalTensor& norm_weight,
                                   const OptionalTensor& grad_sum, bool subtracts_mean,
                                   bool zero_centered, ScalarType dtype, const Integers& request,
                                   std::optional<double> eps) {
  const DeviceGuard guard(normalized.get_device_index());
  Operands operands(normalized, kPurpose);
  std::vector<LinearGradient> linears;
  for (std::size_t i = 0; i < weights.size(); ++i) {
    linears.push_back({operands.matrix(grads.at(i)), operands.weight(weights[i])});
  }
  const ConstMatrix rows = operands.matrix(normalized);
  const LinearNormBackwardArguments arguments{
      .linears = linears,
      .normalized = rows,
      .rstd = operands.vector(rstd),
      .norm = norm_of(operands, norm_weight, {}, subtracts_mean, eps.value_or(0), zero_centered),
      .grad_sum = operands.matrix(grad_sum),
      .grad_input = operands.result(rows.columns, dtype),
      .request = request_of(request),
      .corrects_rounding = eps.has_value()};
  if constexpr (kPurpose == Purpose::kRun) {
    kLinearNormBackward.run(arguments, operands, current_stream(normalized));
    return operands.present_results().front();
  } else {
    return kLinearNormBackward.describe(arguments);
  }
}

// Returns the gradients of `up` and of the gate, and then their column sums.
template <Purpose kPurpose>
auto linear_activation_backward_operator(const Tensor& grad, const Tensor& weight, const Tensor& up,
                                         const OptionalTensor& gate, std::int64_t activation,
                                         bool sums, const Integers& request) {
  const DeviceGuard guard(up.get_device_index());
  Operands operands(up, kPurpose);
  const std::int64_t n = weight.size(1);
  const auto sums_if = [&](bool is_wanted) {
    return operands.vector_result(n, is_wanted ? OptionalType(ScalarType::Float) : std::nullopt);
  };
  const Matrix grad_up = operands.result(n, up.scalar_type());
  const auto grad_gate = operands.result(n, gate ? OptionalType(up.scalar_type()) : std::nullopt);
  LinearActivationBackwardArguments arguments{
      .down = {operands.matrix(grad), operands.weight(weight)},
      .activation = static_cast<Activation>(activation),
      .up = {operands.matrix(up), grad_up, sums_if(sums)},
      .request = request_of(request)};
  const auto gate_sums = sums_if(sums && gate);
  if (gate && grad_gate) {
    arguments.gate = {operands.matrix(*gate), *grad_gate, gate_sums};
  }
  if constexpr (kPurpose == Purpose::kRun) {
    kLinearActivationBackward.run(arguments, operands, current_stream(up));
    return operands.results<4>();
  } else {
    return kLinearActivationBackward.describe(arguments);
  }
}

auto norm_backward_operator(const Tensor& grad, const Tensor& x, const OptionalTensor& mean,
                            const Tensor& rstd, bool is_normalized,
                            const OptionalTensor& norm_weight, const OptionalTensor& grad_sum,
                            bool subtracts_mean, double eps, bool zero_centered,
                            OptionalType input_dtype, OptionalType copy_dtype,
                            OptionalType gain_dtype, OptionalType shift_dtype,
                            OptionalType bias_dtype) {
  const DeviceGuard guard(x.get_device_index());
  Operands operands(x, Purpose::kRun);
  const ConstMatrix rows = operands.matrix(x);
  kNormalizeBackward.run(
      {.grad_output = operands.matrix(grad),
       .x = rows,
       .is_normalized = is_normalized,
       .mean = operands.vector(mean),
       .rstd = operands.vector(rstd),
       .norm = norm_of(operands, norm_weight, {}, subtracts_mean, eps, zero_centered),
       .grad_sum = operands.matrix(grad_sum),
       .grad_input = operands.result(rows.columns, input_dtype),
       .grad_input_copy = operands.result(rows.columns, copy_dtype),
       .grad_norm_weight = operands.vector_result(rows.columns, gain_dtype),
       .grad_norm_bias = operands.vector_result(rows.columns, shift_dtype),
       .grad_bias = operands.vector_result(rows.columns, bias_dtype)},
      operands, current_stream(x));
  return operands.optional_results<5>();
}

auto fold_backward_operator(const Tensor& weight, const OptionalTensor& grad_folded,
                            const OptionalTensor& grad_bias, const OptionalTensor& norm_weight,
                            const OptionalTensor& norm_bias, bool zero_centered,
                            OptionalType weight_dtype, OptionalType gain_dtype,
                            OptionalType shift_dtype) {
  const DeviceGuard guard(weight.get_device_index());
  Operands operands(weight, Purpose::kRun);
  const ConstMatrix rows = operands.matrix(weight);
  kFoldBackward.run({.norm = norm_of(operands, norm_weight, norm_bias, false, 0, zero_centered),
                     .weight = rows,
                     .grad_folded = operands.matrix(grad_folded),
                     .grad_bias = operands.vector(grad_bias),
                     .grad_weight = operands.result(rows.columns, weight_dtype),
                     .grad_norm_weight = operands.vector_result(rows.columns, gain_dtype),
                     .grad_norm_bias = operands.vector_result(rows.columns, shift_dtype)},
                    operands, current_stream(weight));
  return operands.optional_results<3>();
}

Tensors product_operator(const Tensor& left, const Tensor& right, ScalarType dtype) {
  const DeviceGuard guard(left.get_device_index());
  Operands operands(left, Purpose::kRun, "left");
  kProduct.run(
      {operands.weight(left), operands.weight(right), operands.result(right.size(1), dtype)},
      operands, current_stream(left));
  return operands.present_results();
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(freenorm, CUDA, library) {
  library.impl("_linear_norm_backward", TORCH_BOX(&linear_norm_backward_operator<Purpose::kRun>));
  library.impl("_plan_linear_norm_backward",
               TORCH_BOX(&linear_norm_backward_operator<Purpose::kPlan>));
  library.impl("_linear_activation_backward",
               TORCH_BOX(&linear_activation_backward_operator<Purpose::kRun>));
  library.impl("_plan_linear_activation_backward",
               TORCH_BOX(&linear_activation_backward_operator<Purpose::kPlan>));
  library.impl("_norm_backward", TORCH_BOX(&norm_backward_operator));
  library.impl("_fold_backward", TORCH_BOX(&fold_backward_operator));
  library.impl("_product", TORCH_BOX(&product_operator));
}

}  // namespace freenorm::detail
