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
  CUtensorMap x;                     // In boxes of shape.x_box_rows().
  CUtensorMap weights[kMaxLinears];  // As stored. A box is a stage, or square if transposed.
  // These share one line of the constant cache, as a miss there delays the first load.
  LinearTable linears;
  DecodeShape shape;
  int k;                // K.
  bool measures_first;  // If not, the rstd is applied to the product.
  bool splits_norm;     // For a folded LayerNorm: see SplitNorm.
  bool weight_transposed;
  Activation activation;

  NormParams norm;
  Matrix outputs[kMaxLinears];
  Matrix preactivations[kMaxLinears];  // Of null data when not wanted.
  ColumnTerms terms[kMaxLinears];
};

const void* decode_kernel_for(DType dtype, int columns);

}  // namespace freenorm::detail
