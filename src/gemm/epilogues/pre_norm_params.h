// The parameters of the pre-norm epilogue, and the kernels that use it.
#pragma once

#include "gemm/epilogue_ops/activated_output_params.h"
#include "gemm/gemm_params.h"
#include "norm/column_terms.h"

namespace freenorm::detail {

struct PreNormParams {
  CUtensorMap outputs[kMaxLinears];  // In panels.
  ActivatedOutputParams activation;
  ColumnTerms terms[kMaxLinears];
  int k;  // K.
  float eps;
  float cancellation_limit;
  bool normalizes;      // If not, x has been normalized already.
  bool subtracts_mean;  // Then every linear has sums.
  bool has_scales;      // In every linear.
  bool has_offsets;     // In any of the linears.

  ConstMatrix x;  // This and the weights are for rows that are multiplied again.
  ConstMatrix weights[kMaxLinears];

  [[nodiscard]] int epilogue_steps(TileShape tile) const { return activation.epilogue_steps(tile); }
};

// The least share of a product that must be left after its mean is subtracted. The tensor cores
// truncate their sums, so the product errs by up to about 2^-26 of itself for each term. With less
// left, that would show beside the rounding of the result.
constexpr float cancellation_limit(std::int64_t k, DType dtype) {
  constexpr std::int64_t kOtherErrors = 256;  // Of the mean and of the weights' sum, in terms.
  const float result_eps = dtype == DType::kBFloat16 ? 0x1p-7F : 0x1p-10F;
  return static_cast<float>(k + kOtherErrors) * 0x1p-26F / result_eps;
}

// `tile` is one of kTileShapes.
GemmKernel pre_norm_kernel_bf16(TileShape tile);
GemmKernel pre_norm_kernel_fp16(TileShape tile);

}  // namespace freenorm::detail
