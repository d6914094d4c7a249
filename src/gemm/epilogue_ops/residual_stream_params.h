// The residual and the sum of a GEMM, lowered for its kernel.
#pragma once

#include <cuda.h>

namespace freenorm::detail {

struct ResidualStreamParams {
  CUtensorMap residual;  // In boxes as tall as a tile, like the next.
  CUtensorMap sums[2];
  bool adds_residual;
  bool stores_sum;
  bool stores_sum_twice;
  bool is_fp32;  // All of them. If not, they have the operands' dtype.
};

}  // namespace freenorm::detail
