// The parameters of the pre-norm epilogue.
#pragma once

#include "gemm/epilogue_ops/projection_params.h"

namespace freenorm::detail {

struct PreNormParams : ProjectionParams {
  int k;
  float eps;
  float cancellation_limit;
  bool normalizes;      // If not, x has been normalized already.
  bool subtracts_mean;  // If set, every linear has the `sum` term.

  // `x` and `weights` are read only for rows that are multiplied again.
  ConstMatrix x;
  ConstMatrix weights[kMaxLinears];
};

// The distance from 1 to the next number.
constexpr float epsilon_of(DType dtype) {
  switch (dtype) {
    case DType::kBFloat16:
      return 0x1p-7F;
    case DType::kFloat16:
      return 0x1p-10F;
    case DType::kFloat32:
      break;
  }
  return 0x1p-23F;
}

// The least share of a product that must be left after its mean is subtracted. The tensor cores
// truncate their sums, so the product errs by up to about 2^-26 of itself for each term. With less
// left, that would show beside the rounding of the result.
constexpr float cancellation_limit(std::int64_t k, DType dtype) {
  // The errors of the mean and of the weights' sum count as this many more terms.
  constexpr std::int64_t kOtherErrors = 256;
  return static_cast<float>(k + kOtherErrors) * 0x1p-26F / epsilon_of(dtype);
}

}  // namespace freenorm::detail
