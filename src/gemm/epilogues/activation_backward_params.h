// The parameters of the activation-backward epilogue.
#pragma once

#include "freenorm/activation.h"
#include "gemm/gemm_params.h"

namespace freenorm::detail {

// One of the matrices that the activated output was made from.
struct ActivationOperand {
  CUtensorMap values;  // A box of `values` or of `grad` is one panel.
  CUtensorMap grad;
  // Null, or a row of `part_columns` for each kWarpRows rows of `grad`, which receives their column
  // sums. So the sums do not depend on which CTA had which tile.
  float* parts;
};

struct ActivationBackwardParams {
  ActivationOperand input;
  ActivationOperand factor;
  unsigned parts;
  int part_columns;  // The output's width, rounded up to whole tiles.
  Activation activation;
  bool is_gated;  // Without a gate, there is no factor.

  // The epilogue steps for each panel. A plain panel takes its two halves and the store. A gated
  // panel takes the loads, a pause and its four strips.
  static constexpr int kPlainSteps = 3;
  static constexpr int kGatedSteps = 6;

  [[nodiscard]] int epilogue_steps(TileShape tile) const {
    return tile.panels() * (is_gated ? kGatedSteps : kPlainSteps);
  }
};

}  // namespace freenorm::detail
