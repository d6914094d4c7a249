// The parameters of the epilogue that normalizes and rotates each head.
#pragma once

#include "gemm/gemm_params.h"
#include "heads/tile_order.h"
#include "norm/column_terms.h"

namespace freenorm::detail {

struct TransformHeadsParams {
  CUtensorMap outputs[kMaxLinears];  // A box is one panel, here and below.
  // Only the first two linears can have heads. Each map ends at the linear's `key_end`.
  CUtensorMap normalized[kTransformedKinds];
  ColumnTerms terms[kMaxLinears];  // Each has only an offset, which is the bias.
  LinearHeads linears[kMaxLinears];
  HeadParams transform;  // Its tables are not read.
  Matrix rstd;
  const void* angles;  // See gather_angles.h.
  int angle_blocks;
  bool has_biases;
  bool has_norm_biases;
  bool saves;  // `normalized` and `rstd` are written.

  // A step stores a panel of the normalized heads, transforms a unit, or stores a panel of the
  // output.
  [[nodiscard]] int epilogue_steps(TileShape tile) const {
    return (saves ? 2 : 1) * tile.panels() + tile.columns / kUnitColumns;
  }
};

}  // namespace freenorm::detail
