// Checks of the forward operations' arguments.
#include "host/validate/checker.h"
#include "host/validate/validate.h"

namespace freenorm::detail {
namespace {

void require_in_all_or_none(const char* name, bool is_present, bool is_in_first) {
  require(is_present == is_in_first, name, " is ", is_present ? "present" : "absent",
          "; expected them in every linear or in none");
}

void require_output_dtype(const Matrix& output, const char* model, DType dtype, bool may_be_fp32) {
  if (!may_be_fp32 || output.dtype != DType::kFloat32) {
    require_dtype("output", output.dtype, model, dtype);
  }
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

}  // namespace

void validate_extents(const char* name, std::int64_t rows, std::int64_t columns) {
  require(0 <= rows && rows <= kMaxExtent && 0 <= columns && columns <= kMaxExtent, name,
          " has shape [", rows, ", ", columns, "]; expected extents from 0 to ", kMaxExtent);
}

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
  require_output_dtype(arguments.output, "x", x.dtype, arguments.post_residual.has_value());
}

void validate(const NormLinearArguments& arguments, Purpose purpose) {
  const Checker check(purpose);
  const ConstMatrix& x = arguments.x;
  check.matrix("x", x, x.rows, x.columns);
  check.norm(arguments.norm, x.columns);
  require_known(arguments.activation);
  const bool has_affine = arguments.norm.weight || arguments.norm.bias;
  const bool is_folded = !arguments.linears.empty() && arguments.linears.front().terms;
  require(!has_affine || !is_folded,
          "norm has a weight or a bias; expected neither, as the linears are folded");
  require(!arguments.skips_norm || !(has_affine || is_folded),
          "skips_norm is set; expected neither an affine nor folded linears with it");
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
      require_output_dtype(linear.output, "the weight", linear.weight.dtype,
                           arguments.residual.has_value());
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
}

void validate(const ProductArguments& arguments, Purpose purpose) {
  const Checker check(purpose);
  const auto& [left, right, output] = arguments;
  check.weight("left", left, left.columns);
  require_half("left", left.dtype);
  require(right.rows == left.columns, "right has shape [", right.rows, ", ", right.columns,
          "]; expected [", left.columns, ", ", right.columns, "] to match left");
  check.weight("right", right, right.columns);
  require_dtype("right", right.dtype, "left", left.dtype);
  check.matrix("output", output, left.rows, right.columns);
  require_output_dtype(output, "left", left.dtype, true);
}

void validate(Workspace workspace, std::size_t needed_bytes) {
  if (needed_bytes > 0) {
    require(workspace.bytes >= needed_bytes, "workspace has ", workspace.bytes,
            " bytes; expected the plan's ", needed_bytes);
    require(workspace.data != nullptr && is_aligned(workspace.data, Workspace::kAlignment),
            "workspace starts at ", workspace.data, "; expected device memory aligned to ",
            Workspace::kAlignment, " bytes");
  }
}

}  // namespace freenorm::detail
