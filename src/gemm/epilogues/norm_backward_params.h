// The parameters of the norm-backward epilogue.
#pragma once

#include "gemm/gemm_params.h"
#include "norm/mailbox.h"
#include "norm/norm_params.h"

namespace freenorm::detail {

struct NormBackwardParams {
  CUtensorMap normalized_slabs;
  // A box of normalized_panels, grad_sum or `output` is one panel.
  CUtensorMap normalized_panels;
  CUtensorMap grad_sum;
  CUtensorMap output;
  ConstVector rstd;
  NormParams norm;
  ExchangeParams exchange;
  bool corrects_rounding;  // Makes up for the rounding of the normalized rows. See SegmentSums.
  bool adds_grad_sum;
  bool is_fp32;  // The output and grad_sum are fp32. If not, they have the operands' dtype.
  // Computes the whole gradient in `hold`, which spares reading the normalized rows again. It is
  // for a tile that spans whole rows and does not keep them in registers, and for an output that is
  // not fp32. As in PyTorch, the gradient is rounded before grad_sum is added.
  bool finishes_in_hold;

  // There is one step to receive any peers' sums, then one for each panel of the output.
  [[nodiscard]] int epilogue_steps(TileShape tile) const {
    return 1 + tile.panels() * (is_fp32 ? 2 : 1);
  }
};

}  // namespace freenorm::detail
