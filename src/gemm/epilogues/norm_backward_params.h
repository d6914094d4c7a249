// The parameters of the norm-backward epilogue, and the kernels that use it.
#pragma once

#include "gemm/gemm_params.h"
#include "norm/mailbox.h"
#include "norm/norm_params.h"

namespace freenorm::detail {

struct NormBackwardParams {
  CUtensorMap normalized_slabs;
  CUtensorMap normalized_panels;  // In panels, like the next two.
  CUtensorMap grad_sum;
  CUtensorMap output;
  ConstVector rstd;
  NormParams norm;
  ExchangeParams exchange;
  bool corrects_rounding;  // Of the normalized rows. See SegmentSums.
  bool adds_grad_sum;
  bool is_fp32;  // The output, and grad_sum. If not, they have the operands' dtype.
  // Spares reading the normalized rows again. For whole rows, which are not kept in registers, and
  // an output that is not fp32. As in PyTorch, the gradient is rounded before grad_sum is added.
  bool finishes_in_hold;

  // One to receive any peers' sums, then one for each panel of the output.
  [[nodiscard]] int epilogue_steps(TileShape tile) const {
    return 1 + tile.panels() * (is_fp32 ? 2 : 1);
  }
};

// `tile` is one of kTileShapes.
GemmKernel norm_backward_kernel_bf16(TileShape tile);
GemmKernel norm_backward_kernel_fp16(TileShape tile);

}  // namespace freenorm::detail
