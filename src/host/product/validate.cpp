// Checks the arguments of product.
#include "host/product/operation.h"

namespace freenorm::detail {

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
  if (output.dtype != DType::kFloat32) {
    require_dtype("output", output.dtype, "left", left.dtype);
  }
}

}  // namespace freenorm::detail
