// The norm before a GEMM, lowered for its kernel.
#pragma once

namespace freenorm::detail {

struct MeasuredRowsParams {
  int k;
  float eps;
  bool normalizes;  // If not, x has been normalized already.
  bool subtracts_mean;
};

}  // namespace freenorm::detail
