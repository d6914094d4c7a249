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
  require(x.dtype != DType::kFloat32, "x is fp32; expected bf16 or fp16");
  require(weight.columns == x.columns, "weight has shape [", n, ", ", weight.columns,
          "]; expected [", n, ", ", x.columns, "] to match x");
  require(is_row_major(as_stored(weight)), "weight has strides (", weight.row_stride, ", ",
          weight.column_stride, "); expected contiguous rows or columns that do not overlap");
  check.matrix("weight", as_stored(weight), as_stored(weight).rows, as_stored(weight).columns);
  check.vector("bias", arguments.bias, n);
  check.norm(arguments.norm, n);
  check.matrix("residual", arguments.residual, m, n);
  check.matrix("post_residual", arguments.post_residual, m, n);
  check.matrix("output", arguments.output, m, n);
  check.matrix("sum", arguments.sum, m, n);
  require(weight.dtype == x.dtype, "weight is ", name_of(weight.dtype), "; expected ",
          name_of(x.dtype), " like x");
  require(arguments.output.dtype == x.dtype, "output is ", name_of(arguments.output.dtype),
          "; expected ", name_of(x.dtype), " like x");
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
