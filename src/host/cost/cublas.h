// The time of a product by cuBLASLt.
#pragma once

#include "host/cost/model.h"

namespace freenorm::detail {

// The bytes that cuBLASLt moves for each element of its output.
struct CublasOutput {
  int stored_bytes = kOperandBytes;  // Twice an element's size, if it accumulates in place.
  int added_bytes = 0;               // Those of another matrix that it adds to the product.
};

double cublas_time(const ProductShape& shape, CublasOutput output, const CostModel& model);

}  // namespace freenorm::detail
