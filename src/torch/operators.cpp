// The CUDA kernels of the operators that python/freenorm/_operators.py defines. Only the stable
// ABI is used, so one binary serves PyTorch 2.10 and later under any Python.
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/library.h>

#include <string>
#include <tuple>

#include "freenorm/freenorm.h"
#include "host/errors.h"
#include "torch/operands.h"

namespace freenorm::detail {
namespace {

using torch::stable::accelerator::DeviceGuard;
using Tensors = std::vector<Tensor>;
using Integers = std::vector<std::int64_t>;

// Found at run time, so that a CPU-only PyTorch can build and load this library.
Stream current_stream(const Tensor& tensor) {
  using Getter = AOTITorchError (*)(std::int32_t, void**);
  static const auto getter = [] {
    void* library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
    return reinterpret_cast<Getter>(dlsym(library, "aoti_torch_get_current_cuda_stream"));
  }();
  void* stream = nullptr;
  if (getter == nullptr || getter(tensor.get_device_index(), &stream) != AOTI_TORCH_SUCCESS) {
    fail(StatusCode::kCudaError, "PyTorch did not give its current CUDA stream");
  }
  return static_cast<Stream>(stream);
}

Norm norm_of(Operands& operands, const OptionalTensor& weight, const OptionalTensor& bias,
             bool subtracts_mean, double eps, bool zero_centered) {
  return {.kind = subtracts_mean ? NormKind::kLayer : NormKind::kRms,
          .weight = operands.vector(weight),
          .bias = operands.vector(bias),
          .eps = static_cast<float>(eps),
          .zero_centered = zero_centered};
}

std::optional<Matrix> sum_of(Operands& operands, bool return_sum, const Tensor& x,
                             const OptionalTensor& residual, std::int64_t columns) {
  if (!return_sum) {
    return std::nullopt;
  }
  return operands.result(columns, residual.value_or(x).scalar_type());
}

// No numbers, or the fields of PlanRequest in order.
PlanRequest request_of(const Integers& fields) {
  if (fields.empty()) {
    return {};
  }
  const auto field = [&](std::size_t index) { return static_cast<int>(fields.at(index)); };
  return {static_cast<Path>(field(0)), field(1), field(2), field(3), field(4), field(5)};
}

// Whether the plan is fused, its kernel and its reason.
auto description_of(const Plan& plan) {
  return std::tuple(plan.fused(), plan.kernel(), std::string(plan.reason));
}

Results run(LinearNormArguments& arguments, Operands& operands, Stream stream) {
  const auto attempt = [&] {
    Plan plan;
    raise_unless_ok(plan_linear_norm(arguments, plan));
    return linear_norm(arguments, operands.workspace(plan.workspace_bytes), stream);
  };
  Status status = attempt();
  if (status.code == StatusCode::kLaunchRefused && arguments.request.path == Path::kFastest) {
    arguments.request = {.path = Path::kUnfused};
    status = attempt();
  }
  raise_unless_ok(status);
  return operands.results();
}

// Returns the results, or for Purpose::kPlan a description of the plan.
template <Purpose kPurpose>
auto linear_norm_operator(const Tensor& x, const Tensor& weight, const OptionalTensor& bias,
                          const OptionalTensor& norm_weight, const OptionalTensor& norm_bias,
                          const OptionalTensor& residual, const OptionalTensor& post_residual,
                          bool subtracts_mean, double eps, bool zero_centered, bool return_sum,
                          const Integers& request) {
  const DeviceGuard guard(x.get_device_index());
  Operands operands(x, kPurpose);
  LinearNormArguments arguments{
      .x = operands.matrix(x),
      .weight = operands.weight(weight),
      .bias = operands.vector(bias),
      .norm = norm_of(operands, norm_weight, norm_bias, subtracts_mean, eps, zero_centered),
      .residual = operands.matrix(residual),
      .post_residual = operands.matrix(post_residual),
      .output = operands.result(weight.size(0), x.scalar_type()),
      .sum = sum_of(operands, return_sum, x, residual, weight.size(0)),
      .request = request_of(request)};
  if constexpr (kPurpose == Purpose::kRun) {
    return run(arguments, operands, current_stream(x));
  } else {
    Plan plan;
    raise_unless_ok(plan_linear_norm(arguments, plan));
    return description_of(plan);
  }
}

// Likewise. `biases` is empty, or has for each weight its bias, an empty tensor, or if `folded` its
// terms.
template <Purpose kPurpose>
auto norm_linear_operator(const Tensor& x, const Tensors& weights, const Tensors& biases,
                          const OptionalTensor& norm_weight, const OptionalTensor& norm_bias,
                          bool subtracts_mean, double eps, bool zero_centered,
                          std::int64_t activation, bool folded, const Integers& request) {
  const DeviceGuard guard(x.get_device_index());
  Operands operands(x, kPurpose);
  std::vector<Linear> linears;
  for (std::size_t i = 0; i < weights.size(); ++i) {
    Linear& linear = linears.emplace_back(
        Linear{.weight = operands.weight(weights[i]),
               .output = operands.result(weights[i].size(0), weights[i].scalar_type())});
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
  Plan plan;
  raise_unless_ok(plan_norm_linear(arguments, plan));
  if constexpr (kPurpose == Purpose::kRun) {
    raise_unless_ok(
        norm_linear(arguments, operands.workspace(plan.workspace_bytes), current_stream(x)));
    return operands.all_results();
  } else {
    return description_of(plan);
  }
}

Results norm_operator(const Tensor& x, const OptionalTensor& weight, const OptionalTensor& bias,
                      const OptionalTensor& residual, bool subtracts_mean, double eps,
                      bool zero_centered, bool return_sum, ScalarType dtype) {
  const DeviceGuard guard(x.get_device_index());
  Operands operands(x, Purpose::kRun);
  const ConstMatrix input = operands.matrix(x);
  raise_unless_ok(
      normalize({.x = input,
                 .norm = norm_of(operands, weight, bias, subtracts_mean, eps, zero_centered),
                 .residual = operands.matrix(residual),
                 .output = operands.result(input.columns, dtype),
                 .sum = sum_of(operands, return_sum, x, residual, input.columns)},
                current_stream(x)));
  return operands.results();
}

std::int64_t cuda_version() { return CUDART_VERSION; }

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(freenorm, CUDA, library) {
  library.impl("_linear_norm", TORCH_BOX(&linear_norm_operator<Purpose::kRun>));
  library.impl("_plan_linear_norm", TORCH_BOX(&linear_norm_operator<Purpose::kPlan>));
  library.impl("_norm_linear", TORCH_BOX(&norm_linear_operator<Purpose::kRun>));
  library.impl("_plan_norm_linear", TORCH_BOX(&norm_linear_operator<Purpose::kPlan>));
  library.impl("_norm", TORCH_BOX(&norm_operator));
}

STABLE_TORCH_LIBRARY_IMPL(freenorm, CompositeExplicitAutograd, library) {
  library.impl("_cuda_version", TORCH_BOX(&cuda_version));
}

}  // namespace freenorm::detail
