// What follows a cuBLASLt product, as a kernel of its own. Ampere and later.
#pragma once

#include <cuda_runtime_api.h>

#include "freenorm/activation.h"
#include "freenorm/views.h"
#include "norm/column_terms.h"
#include "norm/moments.h"

namespace freenorm::detail {

// preactivation = product * (scale_offset + scale) + offset
// output = activation(preactivation) * factor + residual
//
// Every operand may have any dtype, and the output may be the product. An operand that is absent
// has null data.
struct UnfusedEpilogueParams {
  ConstMatrix product;
  ColumnTerms terms = {};
  float scale_offset = 0;
  // The rest of each row's SplitNorm. It is applied to the product first, together with
  // `terms.sum`.
  const RowScaling* rest = nullptr;
  Activation activation = Activation::kNone;
  Matrix output;
  Matrix preactivation = {};
  ConstMatrix factor = {};
  ConstMatrix residual = {};
};

cudaError_t launch_unfused_epilogue(const UnfusedEpilogueParams& params, cudaStream_t stream);

}  // namespace freenorm::detail
