// The parameters of the decode kernel: `norm_linear` on at most 64 rows.
#pragma once

#include <cuda.h>

#include "decode/decode_shape.h"
#include "device/linear_table.h"
#include "freenorm/activation.h"
#include "norm/column_terms.h"
#include "norm/norm_params.h"

namespace freenorm::detail {

struct DecodeParams {
  CUtensorMap x;  // A box has shape.x_box_rows() rows.
  // The weights are mapped as stored. A box has linear_columns() lines or, if they are transposed,
  // is square.
  CUtensorMap weights[kMaxLinears];
  // The small members from `linears` on share one line of the constant cache, since a miss there
  // delays the first load.
  LinearTable linears;
  DecodeShape shape;
  int k;
  bool splits_norm;  // Set for a folded LayerNorm. See SplitNorm.
  bool weight_transposed;
  bool is_gated;  // The first of two linears is activated, and the second multiplies it.
  Activation activation;

  NormParams norm;
  Matrix outputs[kMaxLinears];
  Matrix preactivations[kMaxLinears];  // Null data if they are not wanted.
  ColumnTerms terms[kMaxLinears];
  ConstMatrix residual;  // Null data if there is none.

  // A tile's columns in each linear. A gate's two have half of the tile each.
  [[nodiscard]] FREENORM_HOST_DEVICE int linear_columns() const {
    return is_gated ? shape.columns / 2 : shape.columns;
  }
};

// Returns null if this build has no such kernel.
const void* find_decode_kernel(DType dtype, int columns);

}  // namespace freenorm::detail
