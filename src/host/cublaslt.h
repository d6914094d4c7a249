// Plain GEMMs, from cuBLASLt.
#pragma once

#include "freenorm/views.h"

namespace freenorm::detail {

// product = x @ weight.T, accumulated in fp32. No extent is zero.
void multiply(const ConstMatrix& x, const ConstMatrix& weight, const Matrix& product,
              Workspace workspace, Stream stream);

}  // namespace freenorm::detail
