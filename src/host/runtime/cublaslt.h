// Plain GEMMs, from cuBLASLt.
#pragma once

#include <optional>

#include "host/runtime/device_facts.h"

namespace freenorm::detail {

// Throws if the matrix has rows that are too far apart for cuBLASLt.
void require_suits_cublas(const char* name, const ConstMatrix& matrix);

// product = x @ weight.T + bias + addend, with every term summed in fp32. x and the weight may have
// either layout. The bias and the addend have the product's dtype, the bias is aligned, and the
// addend may be the product. Only K may be zero. Then there is no bias, and no other addend.
void multiply(const ConstMatrix& x, const ConstMatrix& weight,
              const std::optional<ConstVector>& bias, const Matrix& product, Workspace workspace,
              const Site& site, const std::optional<ConstMatrix>& addend = {});

}  // namespace freenorm::detail
