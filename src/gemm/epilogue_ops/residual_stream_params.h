// The residual and the sum of a GEMM, lowered for its kernel.
#pragma once

#include <cuda.h>

namespace freenorm::detail {

struct ResidualStreamParams {
  // A box of `residual` or of `sums` is one slab.
  CUtensorMap residual;
  CUtensorMap sums[2];
  bool adds_residual;
  bool stores_sum;
  bool stores_sum_twice;
  bool is_fp32;  // The residual and the sums are fp32. If not, they have the operands' dtype.

  [[nodiscard]] constexpr bool is_active() const { return adds_residual || stores_sum; }
};

}  // namespace freenorm::detail
