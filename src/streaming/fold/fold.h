// Folds a norm's affine into the weights of the linear layers that follow it. Hopper only.
#pragma once

#include <cuda_runtime_api.h>

#include <span>

#include "freenorm/views.h"
#include "norm/norm_params.h"

namespace freenorm::detail {

// folded = weight * gain / scale, rounded once; terms = {sum, scale, offset}
//
// `sum` is that of the rounded row. For fp16, `scale` is the power of two that suits the row to its
// range. `offset` is `weight @ norm_bias + bias`, where each term has the relative error of its
// folded weight. A rounding then scales `gain * value + norm_bias` as a whole, as it does in
// PyTorch, even where the two nearly cancel.
struct FoldTask {
  ConstMatrix weight;  // Has aligned rows or columns, and both extents are multiples of 8.
  ConstVector bias;    // Has size zero when absent.
  Matrix folded;       // Has the weight's layout.
  Matrix terms;        // In fp32; see TermRow.
};

// Runs up to kMaxLinears tasks with one dtype, layout and K. The norm's vectors are 16-byte
// aligned.
cudaError_t launch_fold(std::span<const FoldTask> tasks, const NormParams& norm,
                        cudaStream_t stream);

}  // namespace freenorm::detail
