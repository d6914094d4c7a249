// The CUDA kernels of the forward operators that python/freenorm/_ops/operators.py defines. Only the
// stable ABI is used, so one binary serves PyTorch 2.10 and later under any Python.
//
// Each template returns the results, or for Purpose::kPlan a description of the plan.
#include <cuda_runtime_api.h>
#include <torch/csrc/stable/library.h>

#include "torch/call.h"

namespace freenorm::detail {
namespace {

constexpr CoreOperation<LinearNormArguments> kLinearNorm{plan_linear_norm, linear_norm};
constexpr CoreOperation<NormLinearArguments> kNormLinear{plan_norm_linear, norm_linear};

template <Purpose kPurpose>
auto linear_norm_operator(const Tensor& x, const Tensor& weight, const OptionalTensor& bias,
                          const OptionalTensor& norm_weight, const OptionalTensor& norm_bias,
                          const OptionalTensor& residual, const OptionalTensor& post_residual,
                          bool subtracts_mean, double eps, bool zero_centered, bool return_sum,
                          ScalarType dtype, const Integers& request, bool keeps,
                          OptionalType rows_dtype) {
  const DeviceGuard guard(x.get_device_index());
  Operands operands(x, kPurpose);
  const std::int64_t n = weight.size(0);
  LinearNormArguments arguments{
      .x = operands.matrix(x),
      .weight = operands.weight(weight),
      .bias = operands.vector(bias),
      .norm = norm_of(operands, norm_weight, norm_bias, subtracts_mean, eps, zero_centered),
      .residual = operands.matrix(residual),
      .post_residual = operands.matrix(post_residual),
      .output = operands.result(n, dtype),
      .sum = operands.result(n, dtype_if(return_sum, residual.value_or(x))),
      .request = request_of(request)};
  const bool keeps_sum = rows_dtype && *rows_dtype != x.scalar_type();
  (keeps_sum ? arguments.sum_copy : arguments.normalized) = operands.result(n, rows_dtype);
  arguments.mean = operands.statistic(keeps_sum && subtracts_mean);
  arguments.rstd = operands.statistic(keeps);
  if constexpr (kPurpose == Purpose::kRun) {
    kLinearNorm.run(arguments, operands, current_stream(x));
    return operands.results<5>();
  } else {
    return kLinearNorm.describe(arguments);
  }
}

Linear linear_of(Operands& operands, const Tensor& weight, bool keeps_preactivation,
                 OptionalType dtype = {}) {
  return {.weight = operands.weight(weight),
          .output = operands.result(weight.size(0), dtype.value_or(weight.scalar_type())),
          .preactivation = operands.result(weight.size(0), dtype_if(keeps_preactivation, weight))};
}

// `biases` is empty, or has for each weight its bias, an empty tensor, or if `folded` its terms.
template <Purpose kPurpose>
auto norm_linear_operator(const Tensor& x, const Tensors& weights, const Tensors& biases,
                          const OptionalTensor& norm_weight, const OptionalTensor& norm_bias,
                          bool subtracts_mean, double eps, bool zero_centered,
                          std::int64_t activation, bool folded, const Integers& request,
                          bool keeps_preactivation) {
  const DeviceGuard guard(x.get_device_index());
  Operands operands(x, kPurpose);
  std::vector<Linear> linears;
  for (std::size_t i = 0; i < weights.size(); ++i) {
    Linear& linear = linears.emplace_back(linear_of(operands, weights[i], keeps_preactivation));
    if (folded) {
      linear.terms = operands.matrix(biases.at(i));
    } else if (!biases.empty() && biases.at(i).numel() > 0) {
      linear.bias = operands.vector(biases[i]);
    }
  }
  const NormLinearArguments arguments{
      .x = operands.matrix(x),
      .norm = norm_of(operands, norm_weight, norm_bias, subtracts_mean, eps, zero_centered),
      .linears = linears,
      .activation = static_cast<Activation>(activation),
      .request = request_of(request)};
  if constexpr (kPurpose == Purpose::kRun) {
    kNormLinear.run(arguments, operands, current_stream(x));
    return operands.present_results();
  } else {
    return kNormLinear.describe(arguments);
  }
}

template <Purpose kPurpose>
auto linear_operator(const Tensor& x, const Tensor& weight, const OptionalTensor& bias,
                     std::int64_t activation, const Integers& request, bool keeps_preactivation,
                     const OptionalTensor& residual, OptionalType dtype) {
  const DeviceGuard guard(x.get_device_index());
  Operands operands(x, kPurpose);
  Linear linear = linear_of(operands, weight, keeps_preactivation, dtype);
  linear.bias = operands.vector(bias);
  const NormLinearArguments arguments{.x = operands.matrix(x),
                                      .linears = {&linear, 1},
                                      .activation = static_cast<Activation>(activation),
                                      .request = request_of(request),
                                      .skips_norm = true,
                                      .residual = operands.matrix(residual)};
  if constexpr (kPurpose == Purpose::kRun) {
    kNormLinear.run(arguments, operands, current_stream(x));
    return operands.results<2>();
  } else {
    return kNormLinear.describe(arguments);
  }
}

// Returns an MLP's hidden layer, and the preactivations of `up` and of the gate.
template <Purpose kPurpose>
auto hidden_operator(const Tensor& x, const Tensor& up_weight, const OptionalTensor& gate_weight,
                     const OptionalTensor& up_bias, const OptionalTensor& gate_bias,
                     const OptionalTensor& norm_weight, const OptionalTensor& norm_bias,
                     bool normalizes, bool subtracts_mean, double eps, bool zero_centered,
                     std::int64_t activation, const Integers& request, bool keeps) {
  const DeviceGuard guard(x.get_device_index());
  Operands operands(x, kPurpose);
  std::vector<Linear> linears{linear_of(operands, up_weight, keeps)};
  linears.back().bias = operands.vector(up_bias);
  const auto kept_gate =
      operands.result(up_weight.size(0), dtype_if(keeps && gate_weight, up_weight));
  if (gate_weight) {
    const Linear gate{.weight = operands.weight(*gate_weight),
                      .bias = operands.vector(gate_bias),
                      .output = std::exchange(linears.back().output, {}),
                      .preactivation = kept_gate};
    linears.insert(linears.begin(), gate);
  }
  const NormLinearArguments arguments{
      .x = operands.matrix(x),
      .norm = norm_of(operands, norm_weight, norm_bias, subtracts_mean, eps, zero_centered),
      .linears = linears,
      .activation = static_cast<Activation>(activation),
      .request = request_of(request),
      .skips_norm = !normalizes,
      .is_gated = gate_weight.has_value()};
  if constexpr (kPurpose == Purpose::kRun) {
    kNormLinear.run(arguments, operands, current_stream(x));
    return operands.results<3>();
  } else {
    return kNormLinear.describe(arguments);
  }
}

auto norm_operator(const Tensor& x, const OptionalTensor& weight, const OptionalTensor& bias,
                   const OptionalTensor& residual, bool subtracts_mean, double eps,
                   bool zero_centered, bool return_sum, ScalarType dtype, bool keeps,
                   OptionalType rows_dtype) {
  const DeviceGuard guard(x.get_device_index());
  Operands operands(x, Purpose::kRun);
  const ConstMatrix input = operands.matrix(x);
  raise_unless_ok(
      normalize({.x = input,
                 .norm = norm_of(operands, weight, bias, subtracts_mean, eps, zero_centered),
                 .residual = operands.matrix(residual),
                 .output = operands.result(input.columns, dtype),
                 .sum = operands.result(input.columns, dtype_if(return_sum, residual.value_or(x))),
                 .normalized = operands.result(input.columns, rows_dtype),
                 .mean = operands.statistic(keeps && subtracts_mean && !rows_dtype),
                 .rstd = operands.statistic(keeps)},
                current_stream(x)));
  return operands.results<5>();
}

std::int64_t cuda_version() { return CUDART_VERSION; }

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(freenorm, CUDA, library) {
  library.impl("_linear_norm", TORCH_BOX(&linear_norm_operator<Purpose::kRun>));
  library.impl("_plan_linear_norm", TORCH_BOX(&linear_norm_operator<Purpose::kPlan>));
  library.impl("_norm_linear", TORCH_BOX(&norm_linear_operator<Purpose::kRun>));
  library.impl("_plan_norm_linear", TORCH_BOX(&norm_linear_operator<Purpose::kPlan>));
  library.impl("_linear", TORCH_BOX(&linear_operator<Purpose::kRun>));
  library.impl("_plan_linear", TORCH_BOX(&linear_operator<Purpose::kPlan>));
  library.impl("_hidden", TORCH_BOX(&hidden_operator<Purpose::kRun>));
  library.impl("_plan_hidden", TORCH_BOX(&hidden_operator<Purpose::kPlan>));
  library.impl("_norm", TORCH_BOX(&norm_operator));
}

STABLE_TORCH_LIBRARY_IMPL(freenorm, CompositeExplicitAutograd, library) {
  library.impl("_cuda_version", TORCH_BOX(&cuda_version));
}

}  // namespace freenorm::detail
