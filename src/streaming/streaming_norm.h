// The norm as a kernel of its own, which reads and writes each row once. Ampere and later.
#pragma once

#include <cuda_runtime_api.h>

#include "freenorm/views.h"
#include "norm/moments.h"
#include "norm/norm_params.h"

namespace freenorm::detail {

// sum = x + bias + residual;  output = norm(sum) + post_residual
//
// Every operand may have any dtype. One that is absent has null data.
struct StreamingNormParams {
  ConstMatrix x;
  ConstVector bias = {};
  ConstMatrix residual = {};
  NormParams norm;
  ConstMatrix post_residual = {};
  Matrix output;
  Matrix sum = {};
  Matrix normalized = {};
  Matrix sum_copy = {};
  float* mean = nullptr;
  float* rstd = nullptr;
  // If present, only the coarse part of each row's SplitNorm is applied, and `rest` receives the
  // other part.
  RowScaling* rest = nullptr;
};

cudaError_t launch_streaming_norm(const StreamingNormParams& params, cudaStream_t stream);

}  // namespace freenorm::detail
