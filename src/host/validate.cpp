// Checks of public arguments.
#include "host/validate.h"

#include <cmath>

#include "device/layout.h"
#include "host/errors.h"

namespace freenorm::detail {
namespace {

const char* name_of(DType dtype) {
  switch (dtype) {
    case DType::kBFloat16:
      return "bf16";
    case DType::kFloat16:
      return "fp16";
    case DType::kFloat32:
      return "fp32";
  }
  return "an unknown dtype";
}

void require_half(const char* name, DType dtype) {
  require(dtype != DType::kFloat32, name, " is fp32; expected bf16 or fp16");
}

void require_dtype(const char* name, DType dtype, const char* model, DType expected) {
  require(dtype == expected, name, " is ", name_of(dtype), "; expected ", name_of(expected),
          " like ", model);
}

class Checker {
 public:
  explicit Checker(Purpose purpose) : purpose_(purpose) {}

  void matrix(const char* name, const ConstMatrix& matrix, std::int64_t rows,
              std::int64_t columns) const {
    require(matrix.rows == rows && matrix.columns == columns, name, " has shape [", matrix.rows,
            ", ", matrix.columns, "]; expected [", rows, ", ", columns, "]");
    validate_extents(name, rows, columns);
    require(is_row_major(matrix), name, " has strides (", matrix.row_stride, ", ",
            matrix.column_stride, "); expected contiguous rows that do not overlap");
    memory(name, matrix.data, matrix.dtype, rows * columns);
  }

  template <class View>
  void matrix(const char* name, const std::optional<View>& view, std::int64_t rows,
              std::int64_t columns) const {
    if (view) {
      matrix(name, *view, rows, columns);
    }
  }

  // Either layout. `k` is the width of the input.
  void weight(const char* name, const ConstMatrix& weight, std::int64_t k) const {
    require(weight.columns == k, name, " has shape [", weight.rows, ", ", weight.columns,
            "]; expected [", weight.rows, ", ", k, "] to match x");
    const ConstMatrix stored = as_stored(weight);
    require(is_row_major(stored), name, " has strides (", weight.row_stride, ", ",
            weight.column_stride, "); expected contiguous rows or columns that do not overlap");
    matrix(name, stored, stored.rows, stored.columns);
  }

  void terms(const char* name, const ConstMatrix& terms, std::int64_t n) const {
    matrix(name, terms, kFoldedTerms, n);
    require(terms.dtype == DType::kFloat32, name, " is ", name_of(terms.dtype), "; expected fp32");
  }

  void vector(const char* name, const std::optional<ConstVector>& vector, std::int64_t size) const {
    if (vector) {
      require(vector->size == size, name, " has size ", vector->size, "; expected ", size);
      memory(name, vector->data, vector->dtype, size);
    }
  }

  void norm(const Norm& norm, std::int64_t columns) const {
    require(norm.kind == NormKind::kRms || norm.kind == NormKind::kLayer, "norm.kind is ",
            static_cast<int>(norm.kind), "; expected kRms or kLayer");
    require(std::isfinite(norm.eps) && norm.eps >= 0, "norm.eps is ", norm.eps,
            "; expected a finite number that is not negative");
    vector("norm.weight", norm.weight, columns);
    vector("norm.bias", norm.bias, columns);
  }

 private:
  void memory(const char* name, const void* data, DType dtype, std::int64_t elements) const {
    require(dtype <= DType::kFloat32, name, " has ", name_of(dtype),
            "; expected bf16, fp16 or fp32");
    require(data != nullptr || elements == 0 || purpose_ == Purpose::kPlan, name,
            " has null data; expected device memory");
    require(is_aligned(data, size_of(dtype)), name, " starts at ", data,
            "; expected a multiple of its element size");
  }

  Purpose purpose_;
};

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
  require_dtype("weight", weight.dtype, "x", x.dtype);
  require_dtype("output", arguments.output.dtype, "x", x.dtype);
}

void validate(const NormLinearArguments& arguments, Purpose purpose) {
  const Checker check(purpose);
  const ConstMatrix& x = arguments.x;
  check.matrix("x", x, x.rows, x.columns);
  check.norm(arguments.norm, x.columns);
  require(arguments.activation <= Activation::kHardswish, "activation is ",
          static_cast<int>(arguments.activation), "; expected a member of Activation");
  require(!arguments.linears.empty(), "linears is empty; expected at least one");
  const Linear& first = arguments.linears.front();
  require(!first.terms || !(arguments.norm.weight || arguments.norm.bias),
          "norm has a weight or a bias; expected neither, as the linears are folded");
  for (std::size_t i = 0; i < arguments.linears.size(); ++i) {
    const Linear& linear = arguments.linears[i];
    const std::int64_t n = linear.weight.rows;
    try {
      check.weight("weight", linear.weight, x.columns);
      check.vector("bias", linear.bias, n);
      check.matrix("output", linear.output, x.rows, n);
      require_half("weight", linear.weight.dtype);
      require_dtype("weight", linear.weight.dtype, "the first", first.weight.dtype);
      require_dtype("output", linear.output.dtype, "the weight", linear.weight.dtype);
      require(linear.terms.has_value() == first.terms.has_value(), "terms is ",
              linear.terms ? "present" : "absent", "; expected them in every linear or in none");
      if (linear.terms) {
        check.terms("terms", *linear.terms, n);
        require(!linear.bias, "bias is present; expected none, as the linear is folded");
      }
    } catch (const Error& error) {
      fail(error.code(), "linears[", i, "].", error.what());
    }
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
