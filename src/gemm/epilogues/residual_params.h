// The parameters of the residual epilogue.
#pragma once

#include "gemm/epilogue_ops/residual_stream_params.h"
#include "gemm/gemm_params.h"
#include "norm/column_terms.h"

namespace freenorm::detail {

struct ResidualParams {
  CUtensorMap output;           // A box is one panel.
  ResidualStreamParams stream;  // Stores no sum.
  ColumnTerms terms;            // Has only an offset, which is the bias.

  // There is one step for each panel of the output.
  [[nodiscard]] static int epilogue_steps(TileShape tile) { return tile.panels(); }
};

}  // namespace freenorm::detail
