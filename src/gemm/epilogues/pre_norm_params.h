// The parameters of the pre-norm epilogue, and the kernels that use it.
#pragma once

#include "freenorm/activation.h"
#include "gemm/gemm_params.h"
#include "norm/column_terms.h"

namespace freenorm::detail {

struct PreNormParams {
  CUtensorMap outputs[kMaxLinears];  // In panels, like the next.
  CUtensorMap preactivations[kMaxLinears];
  ColumnTerms terms[kMaxLinears];
  int depth;  // K.
  float eps;
  Activation activation;
  int activates;        // Whether that is not kNone. A whole word can be tested without a load.
  bool normalizes;      // If not, x has been normalized already.
  bool subtracts_mean;  // Then every linear has sums.
  bool has_scales;      // In every linear.
  bool has_offsets;     // In any of the linears.
  bool stores_preactivations;

  // One for each panel of the output.
  [[nodiscard]] static int steps(TileShape tile) { return tile.columns / kBoxEdge; }
};

// `tile` is one of kTileShapes.
GemmKernel pre_norm_kernel_bf16(TileShape tile);
GemmKernel pre_norm_kernel_fp16(TileShape tile);

}  // namespace freenorm::detail
