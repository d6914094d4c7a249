// Checks the arguments of normalize, dropout_factors, normalize_backward and fold_backward.
#include "host/normalize/operation.h"
#include "host/validate/branch.h"

namespace freenorm::detail {

void validate(const NormalizeArguments& arguments) {
  const Checker check(Purpose::kRun);
  const std::int64_t rows = arguments.x.rows;
  const std::int64_t columns = arguments.x.columns;
  check.matrix("x", arguments.x, rows, columns);
  check.norm(arguments.norm, columns);
  check.matrix("residual", arguments.residual, rows, columns);
  check.matrix("output", arguments.output, rows, columns);
  check.matrix("sum", arguments.sum, rows, columns);
  check.matrix("normalized", arguments.normalized, rows, columns);
  check.fp32_vector("mean", arguments.mean, rows);
  check.fp32_vector("rstd", arguments.rstd, rows);
  validate_block_options(arguments, check, rows, columns);
}

void validate(const Dropout& dropout, const Matrix& factors) {
  const Checker check(Purpose::kRun);
  BranchChecker(check, factors.rows, factors.columns).dropout(dropout);
  check.matrix("factors", factors, factors.rows, factors.columns);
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

}  // namespace freenorm::detail
