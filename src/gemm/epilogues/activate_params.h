// The parameters of the epilogue that adds a bias and applies an activation or a gate.
#pragma once

#include "gemm/epilogue_ops/activated_output_params.h"
#include "gemm/gemm_params.h"
#include "norm/column_terms.h"

namespace freenorm::detail {

struct ActivateParams {
  CUtensorMap outputs[kMaxLinears];  // A box is one panel.
  ActivatedOutputParams activation;
  ColumnTerms terms[kMaxLinears];
  bool has_scales;  // Every linear has the `scale` term.

  [[nodiscard]] int epilogue_steps(TileShape tile) const { return activation.epilogue_steps(tile); }
};

}  // namespace freenorm::detail
