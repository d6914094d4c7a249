// Checks the arguments of linear_activation_backward.
#include "host/activation_backward/operation.h"

namespace freenorm::detail {

void validate(const LinearActivationBackwardArguments& arguments, Purpose purpose) {
  const Checker check(purpose);
  const ConstMatrix& grad_output = arguments.down.grad_output;
  const ConstMatrix& weight = arguments.down.weight;
  const std::int64_t m = grad_output.rows;
  const std::int64_t n = weight.columns;
  check.weight("down.weight", weight, n);
  require_half("down.weight", weight.dtype);
  check.matrix("down.grad_output", grad_output, m, weight.rows);
  require_dtype("down.grad_output", grad_output.dtype, "the weight", weight.dtype);
  require_known(arguments.activation);
  const auto check_projection = [&](const Projection& projection) {
    check.matrix("preactivation", projection.preactivation, m, n);
    require_dtype("preactivation", projection.preactivation.dtype, "the weight", weight.dtype);
    check.matrix("grad", projection.grad, m, n);
    require_dtype("grad", projection.grad.dtype, "the weight", weight.dtype);
    check.vector("grad_bias", projection.grad_bias, n);
  };
  with_prefix([&] { check_projection(arguments.up); }, "up.");
  if (const auto& gate = arguments.gate) {
    with_prefix([&] { check_projection(*gate); }, "gate.");
  }
}

}  // namespace freenorm::detail
