// Checks the arguments of normalize, dropout_factors, normalize_backward and fold_backward.
#include "host/normalize/operation.h"
#include "host/validate/branch.h"

namespace freenorm::detail {
namespace {

void validate_saved_norm(const NormalizeBackwardArguments& arguments, const Checker& check) {
  const ConstMatrix& x = arguments.x;
  check.matrix("x", x, x.rows, x.columns);
  check.norm(arguments.norm, x.columns);
  const bool needs_mean = arguments.norm.kind == NormKind::kLayer && !arguments.is_normalized;
  require(arguments.mean.has_value() == needs_mean, "mean is ", needs_mean ? "absent" : "present",
          "; expected it only, and always, where x is the input of a LayerNorm");
  check.fp32_vector("mean", arguments.mean, x.rows);
  check.fp32_vector("rstd", arguments.rstd, x.rows);
}

void validate_without_norm(const NormalizeBackwardArguments& arguments) {
  const auto absent = [](const char* name, const auto& view) {
    require_absent_without_norm(name, view.has_value());
  };
  require_absent_without_norm("x", arguments.x.rows != 0 && arguments.x.columns != 0);
  require_absent_without_norm("rstd", arguments.rstd.size != 0);
  absent("mean", arguments.mean);
  absent("norm.weight", arguments.norm.weight);
  absent("norm.bias", arguments.norm.bias);
  absent("grad_sum", arguments.grad_sum);
  absent("grad_norm_weight", arguments.grad_norm_weight);
  absent("grad_norm_bias", arguments.grad_norm_bias);
  absent("grad_output_copy", arguments.grad_output_copy);
  absent("sample_affine.weight", arguments.sample_affine.weight);
  absent("sample_affine.bias", arguments.sample_affine.bias);
  absent("grad_sample_weight", arguments.grad_sample_weight);
  absent("grad_sample_bias", arguments.grad_sample_bias);
}

void validate_sample_gradients(const NormalizeBackwardArguments& arguments, BranchChecker& options,
                               std::int64_t n) {
  require(!arguments.grad_sample_weight || !arguments.grad_norm_weight,
          "grad_sample_weight is present; expected none, as grad_norm_weight is too");
  require(!arguments.grad_sample_bias || !arguments.grad_norm_bias,
          "grad_sample_bias is present; expected none, as grad_norm_bias is too");
  const auto validate_one = [&](const char* name, const std::optional<Matrix>& gradient,
                                const std::optional<ConstMatrix>& parameter) {
    if (gradient && parameter) {
      require(gradient->rows == parameter->rows, name, " has ", gradient->rows, " rows; expected ",
              parameter->rows, " like its member of sample_affine");
    }
    options.samples(name, gradient, n);
  };
  validate_one("grad_sample_weight", arguments.grad_sample_weight, arguments.sample_affine.weight);
  validate_one("grad_sample_bias", arguments.grad_sample_bias, arguments.sample_affine.bias);
}

void validate_branch_gradients(const BranchBackward& backward, const Checker& check, std::int64_t m,
                               std::int64_t n) {
  const Branch& branch = backward.branch;
  const auto needs_norm = [&](const char* name, const auto& view) {
    require(!view || branch.norm, name, " is present; expected none, as the branch has no norm");
  };
  needs_norm("branch.rstd", backward.rstd);
  needs_norm("branch.grad_norm_weight", backward.grad_norm_weight);
  needs_norm("branch.grad_norm_bias", backward.grad_norm_bias);
  require(!backward.grad_scale || branch.scale,
          "branch.grad_scale is present; expected none, as the branch has no scale");
  require(backward.rows || !(branch.norm || backward.grad_scale),
          "branch.rows is absent; expected it, for the branch's norm or for branch.grad_scale");
  require(backward.rstd || !branch.norm,
          "branch.rstd is absent; expected it, for the branch's norm");
  check.matrix("branch.rows", backward.rows, m, n);
  check.fp32_vector("branch.rstd", backward.rstd, m);
  check.matrix("branch.grad_term", backward.grad_term, m, n);
  if (branch.scale) {
    check.matrix("branch.grad_scale", backward.grad_scale, branch.scale->rows,
                 branch.scale->columns);
  }
  check.vector("branch.grad_norm_weight", backward.grad_norm_weight, n);
  check.vector("branch.grad_norm_bias", backward.grad_norm_bias, n);
}

}  // namespace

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
  check.dropout(dropout);
  check.matrix("factors", factors, factors.rows, factors.columns);
}

void validate(const NormalizeBackwardArguments& arguments, Purpose purpose) {
  const Checker check(purpose);
  const ConstMatrix& model = arguments.skips_norm ? arguments.grad_output : arguments.x;
  const std::int64_t m = model.rows;
  const std::int64_t n = model.columns;
  arguments.skips_norm ? validate_without_norm(arguments) : validate_saved_norm(arguments, check);
  check.matrix("grad_output", arguments.grad_output, m, n);
  check.matrix("grad_output_copy", arguments.grad_output_copy, m, n);
  check.matrix("grad_sum", arguments.grad_sum, m, n);
  check.matrix("grad_input", arguments.grad_input, m, n);
  check.matrix("grad_input_copy", arguments.grad_input_copy, m, n);
  check.vector("grad_norm_weight", arguments.grad_norm_weight, n);
  check.vector("grad_norm_bias", arguments.grad_norm_bias, n);
  check.vector("grad_bias", arguments.grad_bias, n);

  BranchChecker options(check, m, n);
  options.branch(arguments.branch.branch);
  options.affine(arguments.sample_affine, arguments.norm);
  validate_sample_gradients(arguments, options, n);
  validate_branch_gradients(arguments.branch, check, m, n);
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
