// The sizes of an activation's backward pass, and what the fused kernel and cuBLASLt require of it.
#include "host/activation_backward/problem.h"

#include "host/gemm/requirements.h"

namespace freenorm::detail {

ActivationBackwardProblem problem_of(const LinearActivationBackwardArguments& arguments) {
  const auto& [grad_output, weight] = arguments.down;
  ActivationBackwardProblem problem{
      {.m = grad_output.rows,
       .k = weight.rows,
       .weights_transposed = is_row_major(weight),
       .suits_cublas = suits_cublas(grad_output) && suits_cublas(as_stored(weight)) &&
                       suits_cublas(arguments.up.grad),
       .unsupported_reason = why_weight_unsupported(weight.transposed()),
       .skips_norm = true,
       .activation = arguments.activation,
       .dtype = weight.dtype}};
  problem.is_gated = arguments.gate.has_value();
  if (weight.columns > 0) {
    problem.gemm.widths.push_back(weight.columns);
  }
  bool is_aligned = suits_tensor_map(grad_output);
  for (const auto& projection : {std::optional(arguments.up), arguments.gate}) {
    if (projection) {
      is_aligned &=
          suits_tensor_map(projection->preactivation) && suits_tensor_map(projection->grad);
      problem.bias_gradients += projection->grad_bias ? 1 : 0;
    }
  }
  if (problem.gemm.unsupported_reason == nullptr && !is_aligned) {
    problem.gemm.unsupported_reason = kMisaligned;
  }
  return problem;
}

ActivationBackwardProblem problem_of(const ActivationBackwardArguments& arguments) {
  const ConstMatrix& grad_output = arguments.grad_output;
  ActivationBackwardProblem problem{{.m = grad_output.rows, .dtype = grad_output.dtype}};
  if (grad_output.columns > 0) {
    problem.gemm.widths = {grad_output.columns};
  }
  problem.bias_gradients =
      (arguments.up.grad_bias ? 1 : 0) + (arguments.gate && arguments.gate->grad_bias ? 1 : 0);
  return problem;
}

}  // namespace freenorm::detail
