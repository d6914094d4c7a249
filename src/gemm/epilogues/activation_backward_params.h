// The parameters of the activation-backward epilogue, and the kernels that use it.
#pragma once

#include "freenorm/activation.h"
#include "gemm/gemm_params.h"

namespace freenorm::detail {

// One of the matrices that the activated output was made from.
struct ActivationOperand {
  CUtensorMap values;  // In panels, like the next.
  CUtensorMap grad;
  // Null, or a row of `part_columns` for each consumer warp down the band: the column sums of its
  // rows of `grad`.
  float* parts;
};

struct ActivationBackwardParams {
  ActivationOperand input;
  ActivationOperand factor;
  int part_columns;  // Whole tiles.
  Activation activation;
  bool is_gated;  // If not, there is no factor.

  // For each panel: two halves and the store or, with a gate, the loads, a pause and four strips.
  static constexpr int kPlainSteps = 3;
  static constexpr int kGatedSteps = 6;

  [[nodiscard]] int epilogue_steps(TileShape tile) const {
    return tile.panels() * (is_gated ? kGatedSteps : kPlainSteps);
  }
};

// `tile` is one of kGateTileShapes.
GemmKernel activation_backward_kernel_bf16(TileShape tile);
GemmKernel activation_backward_kernel_fp16(TileShape tile);

}  // namespace freenorm::detail
