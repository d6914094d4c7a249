// Checks the arguments of linear_norm and linear_norm_backward.
#include "host/linear_norm/operation.h"
#include "host/validate/branch.h"

namespace freenorm::detail {

void validate(const LinearNormArguments& arguments, Purpose purpose) {
  const Checker check(purpose);
  const ConstMatrix& x = arguments.x;
  const ConstMatrix& weight = arguments.weight;
  const std::int64_t m = x.rows;
  const std::int64_t n = weight.rows;
  check.matrix("x", x, m, x.columns);
  require_half("x", x.dtype);
  check.weight("weight", weight, x.columns);
  check.vector("bias", arguments.bias, n);
  check.norm(arguments.norm, n);
  check.matrix("residual", arguments.residual, m, n);
  check.matrix("post_residual", arguments.post_residual, m, n);
  check.matrix("output", arguments.output, m, n);
  check.matrix("sum", arguments.sum, m, n);
  check.matrix("normalized", arguments.normalized, m, n);
  check.matrix("sum_copy", arguments.sum_copy, m, n);
  check.fp32_vector("mean", arguments.mean, m);
  check.fp32_vector("rstd", arguments.rstd, m);
  require_dtype("weight", weight.dtype, "x", x.dtype);
  if (arguments.output.dtype != DType::kFloat32) {
    require_dtype("output", arguments.output.dtype, "x", x.dtype);
  }
  validate_block_options(arguments, check, m, n);
  if (arguments.skips_norm) {
    require_absent_without_norm("post_residual", arguments.post_residual.has_value());
    require_absent_without_norm("sum_copy", arguments.sum_copy.has_value());
  }
}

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

}  // namespace freenorm::detail
