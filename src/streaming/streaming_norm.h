// The norm as a kernel of its own, which reads and writes each row once. Ampere and later.
#pragma once

#include <cuda_runtime_api.h>

#include "freenorm/views.h"
#include "norm/branch_params.h"
#include "norm/moments.h"

namespace freenorm::detail {

// sum = branch(x + bias) + residual;  output = norm(sum) + post_residual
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
  // other part. It does not combine with the members below.
  RowScaling* rest = nullptr;

  BranchParams branch = {};
  Matrix branch_rows = {};  // These two are the BranchSaves.
  float* branch_rstd = nullptr;
  // If present, it is the norm's whole affine, and the weight and the bias of `norm` are ignored.
  std::optional<SampleAffineParams> sample_affine = {};
  Matrix output_copy = {};
  bool skips_norm = false;
  // Where x begins in the call whose rows the dropout and the samples count.
  std::int64_t first_row = 0;
};

cudaError_t launch_streaming_norm(const StreamingNormParams& params, cudaStream_t stream);

}  // namespace freenorm::detail
