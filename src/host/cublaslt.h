// Plain GEMMs, from cuBLASLt.
#pragma once

#include <optional>

#include "freenorm/views.h"

namespace freenorm::detail {

// Throws if the matrix has more padding than cuBLASLt can take.
void require_suits_cublas(const char* name, const ConstMatrix& matrix);

enum class Destination : bool { kOverwrite, kAdd };

// product = x @ weight.T + bias, accumulated in fp32. The bias is aligned, and has the product's
// dtype. Only K may be zero, and then there is no bias, and the product's padding is cleared too.
void multiply(const ConstMatrix& x, const ConstMatrix& weight,
              const std::optional<ConstVector>& bias, const Matrix& product, Workspace workspace,
              Stream stream, Destination destination = Destination::kOverwrite);

}  // namespace freenorm::detail
