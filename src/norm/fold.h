// Folds a norm's affine into the weights of the linear layers that follow it. Hopper only.
#pragma once

#include <cuda_runtime_api.h>

#include <span>

#include "freenorm/views.h"
#include "norm/norm_params.h"

namespace freenorm::detail {

// folded = (weight * gain - centre) / scale, rounded once; terms = {sum, scale, offset}
//
// For LayerNorm, `centre` is about the mean of a row of `weight * gain`. It changes no result,
// since a normalized row sums to zero, but it keeps a large mean of x from growing in the
// accumulators. It is a multiple of the ulp of the row's peak, or weights that were exact would all
// round the same way. `sum` is that of the rounded row. For fp16, `scale` is the power of two that
// suits the row to its range.
struct FoldJob {
  ConstMatrix weight;  // With aligned rows or columns, and both extents multiples of 8.
  ConstVector bias;    // Of size zero when absent.
  Matrix folded;       // Laid out like the weight.
  Matrix terms;        // In fp32; see TermRow.
};

// Up to kMaxLinears jobs with one dtype, layout and K. The norm's vectors are 16-byte aligned.
cudaError_t launch_fold(std::span<const FoldJob> jobs, const NormParams& norm, cudaStream_t stream);

}  // namespace freenorm::detail
