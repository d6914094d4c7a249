// Checks of the backward operations' arguments.
#include "host/validate/checker.h"

namespace freenorm::detail {

void validate(const LinearNormBackwardArguments& arguments, Purpose purpose) {
  const Checker check(purpose);
  const std::int64_t m = arguments.normalized.rows;
  const std::int64_t n = arguments.normalized.columns;
  check.matrix("normalized", arguments.normalized, m, n);
  check.fp32_vector("rstd", arguments.rstd, m);
  check.norm(arguments.norm, n);
  check.matrix("grad_sum", arguments.grad_sum, m, n);
  check.matrix("grad_input", arguments.grad_input, m, n);
  check_each(arguments.linears, [&](const LinearGradient& linear) {
    const DType dtype = linear.weight.dtype;
    check.weight("weight", linear.weight, n, "normalized");
    check.matrix("grad_output", linear.grad_output, m, linear.weight.rows);
    require_half("weight", dtype);
    require_dtype("weight", dtype, "the first", arguments.linears.front().weight.dtype);
    require_dtype("grad_output", linear.grad_output.dtype, "the weight", dtype);
  });
}

void validate(const NormalizeBackwardArguments& arguments, Purpose purpose) {
  const Checker check(purpose);
  const std::int64_t m = arguments.x.rows;
  const std::int64_t n = arguments.x.columns;
  check.matrix("x", arguments.x, m, n);
  check.matrix("grad_output", arguments.grad_output, m, n);
  check.norm(arguments.norm, n);
  const bool needs_mean = arguments.norm.kind == NormKind::kLayer && !arguments.is_normalized;
  require(arguments.mean.has_value() == needs_mean, "mean is ", needs_mean ? "absent" : "present",
          "; expected it only, and always, where x is the input of a LayerNorm");
  check.fp32_vector("mean", arguments.mean, m);
  check.fp32_vector("rstd", arguments.rstd, m);
  check.matrix("grad_sum", arguments.grad_sum, m, n);
  check.matrix("grad_input", arguments.grad_input, m, n);
  check.matrix("grad_input_copy", arguments.grad_input_copy, m, n);
  check.vector("grad_norm_weight", arguments.grad_norm_weight, n);
  check.vector("grad_norm_bias", arguments.grad_norm_bias, n);
  check.vector("grad_bias", arguments.grad_bias, n);
}

void validate(const FoldBackwardArguments& arguments, Purpose purpose) {
  const Checker check(purpose);
  const std::int64_t k = arguments.weight.rows;
  const std::int64_t n = arguments.weight.columns;
  check.matrix("weight", arguments.weight, k, n);
  check.norm(arguments.norm, n);
  check.matrix("grad_folded", arguments.grad_folded, k, n);
  check.fp32_vector("grad_bias", arguments.grad_bias, k);
  check.matrix("grad_weight", arguments.grad_weight, k, n);
  check.vector("grad_norm_weight", arguments.grad_norm_weight, n);
  check.vector("grad_norm_bias", arguments.grad_norm_bias, n);
  require(arguments.grad_folded || !(arguments.grad_weight || arguments.grad_norm_weight),
          "grad_folded is absent; expected it, for grad_weight or grad_norm_weight");
  require(
      arguments.grad_bias ||
          !(arguments.grad_norm_bias || (arguments.grad_weight && arguments.norm.bias)),
      "grad_bias is absent; expected it, for grad_norm_bias, or for grad_weight with norm.bias");
}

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
