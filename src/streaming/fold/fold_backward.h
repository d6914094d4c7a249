// Takes the gradient of a folded weight back to the weight and the norm's affine. Ampere and later.
#pragma once

#include <cuda_runtime_api.h>

#include "norm/norm_params.h"
#include "streaming/column_sums.h"

namespace freenorm::detail {

// The members mean what they do in FoldBackwardArguments. An operand that is absent has null data.
struct FoldBackwardParams {
  NormParams norm;
  ConstMatrix weight;
  ConstMatrix grad_folded;
  const float* grad_bias;
  Matrix grad_weight;
  ColumnSums grad_norm_weight;
  ColumnSums grad_norm_bias;
  void* queues;  // The memory of StreamingGrid::queues().
};

// Launches one kernel, and one more for any column sums.
cudaError_t launch_fold_backward(const FoldBackwardParams& params, const StreamingGrid& shape,
                                 cudaStream_t stream);

}  // namespace freenorm::detail
