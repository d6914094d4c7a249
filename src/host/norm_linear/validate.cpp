// Checks the arguments of norm_linear and fold.
#include "host/heads/operation.h"
#include "host/norm_linear/operation.h"
#include "host/validate/branch.h"
#include "norm/branch_params.h"

namespace freenorm::detail {
namespace {

void require_in_all_or_none(const char* name, bool is_present, bool is_in_first) {
  require(is_present == is_in_first, name, " is ", is_present ? "present" : "absent",
          "; expected them in every linear or in none");
}

void validate_gate(std::span<const Linear> linears) {
  require(linears.size() == 2, "linears has ", linears.size(),
          " entries; expected 2, as is_gated is set");
  require(linears[1].weight.rows == linears[0].weight.rows, "linears[1].weight has ",
          linears[1].weight.rows, " rows; expected ", linears[0].weight.rows,
          " like the first, as is_gated is set");
  const Matrix& output = linears[1].output;
  require(output.data == nullptr && output.rows == 0 && output.columns == 0,
          "linears[1].output is present; expected it empty, as is_gated is set");
}

void validate_norm(const NormLinearArguments& arguments, const Checker& check) {
  const ConstMatrix& x = arguments.x;
  check.norm(arguments.norm, x.columns);
  const bool has_affine = arguments.norm.weight || arguments.norm.bias;
  const bool is_folded = !arguments.linears.empty() && arguments.linears.front().terms;
  require(!has_affine || !is_folded,
          "norm has a weight or a bias; expected neither, as the linears are folded");
  require(!arguments.skips_norm || !(has_affine || is_folded),
          "skips_norm is set; expected neither an affine nor folded linears with it");
  if (is_present(arguments.sample_affine)) {
    require(!arguments.skips_norm && !is_folded,
            "sample_affine is present; expected neither skips_norm nor folded linears with it");
    BranchChecker(check, x.rows, x.columns).affine(arguments.sample_affine, arguments.norm);
  }
}

}  // namespace

void validate(const NormLinearArguments& arguments, Purpose purpose) {
  const Checker check(purpose);
  const ConstMatrix& x = arguments.x;
  check.matrix("x", x, x.rows, x.columns);
  validate_norm(arguments, check);
  require_known(arguments.activation);
  if (arguments.is_gated) {
    validate_gate(arguments.linears);
  }
  check_each(arguments.linears, [&](const Linear& linear) {
    const Linear& first = arguments.linears.front();
    const std::int64_t n = linear.weight.rows;
    check.weight("weight", linear.weight, x.columns);
    check.vector("bias", linear.bias, n);
    require_half("weight", linear.weight.dtype);
    require_dtype("weight", linear.weight.dtype, "the first", first.weight.dtype);
    if (!arguments.is_gated || &linear == &first) {
      check.matrix("output", linear.output, x.rows, n);
      if (!arguments.residual || linear.output.dtype != DType::kFloat32) {
        require_dtype("output", linear.output.dtype, "the weight", linear.weight.dtype);
      }
    }
    require_in_all_or_none("terms", linear.terms.has_value(), first.terms.has_value());
    if (linear.terms) {
      check.terms("terms", *linear.terms, n);
      require(!linear.bias, "bias is present; expected none, as the linear is folded");
    }
    require_in_all_or_none("preactivation", linear.preactivation.has_value(),
                           first.preactivation.has_value());
    if (linear.preactivation) {
      check.matrix("preactivation", linear.preactivation, x.rows, n);
      require_dtype("preactivation", linear.preactivation->dtype, "the weight",
                    linear.weight.dtype);
      require(arguments.activation != Activation::kNone || arguments.is_gated,
              "preactivation is present; expected none, as there is no activation");
    }
  });
  if (arguments.skips_norm) {
    require_dtype("x", x.dtype, "the weights", arguments.linears.front().weight.dtype);
  }
  if (arguments.residual) {
    require(arguments.skips_norm && arguments.linears.size() == 1 &&
                arguments.activation == Activation::kNone,
            "residual is present; expected it only with skips_norm, one linear and no activation");
    check.matrix("residual", arguments.residual, x.rows, arguments.linears.front().weight.rows);
  }
  validate_heads(arguments, check);
}

void validate(const FoldArguments& arguments) {
  const Checker check(Purpose::kRun);
  const ConstMatrix& weight = arguments.weight;
  const ConstMatrix folded = arguments.folded_weight;
  check.weight("weight", weight, weight.columns);
  require_half("weight", weight.dtype);
  check.norm(arguments.norm, weight.columns);
  check.vector("bias", arguments.bias, weight.rows);
  const ConstMatrix stored = as_stored(weight);
  check.matrix(is_row_major(weight) ? "folded_weight" : "folded_weight.transposed()",
               is_row_major(weight) ? folded : folded.transposed(), stored.rows, stored.columns);
  require_dtype("folded_weight", folded.dtype, "weight", weight.dtype);
  check.terms("terms", arguments.terms, weight.rows);
}

}  // namespace freenorm::detail
