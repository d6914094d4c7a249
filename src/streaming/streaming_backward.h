// The norm's backward pass as a kernel of its own, with its parameters' gradients. Ampere and
// later.
#pragma once

#include <cuda_runtime_api.h>

#include "device/sequences.h"
#include "norm/norm_params.h"
#include "norm/row_gradient.h"
#include "streaming/column_sums.h"

namespace freenorm::detail {

// The members mean what they do in NormalizeBackwardArguments. An operand that is absent has null
// data.
struct StreamingBackwardParams {
  ConstMatrix grad_output;
  ConstMatrix x;
  bool is_normalized;
  bool corrects_rounding = false;  // Makes up for rounded normalized rows. See SegmentSums.
  const float* mean = nullptr;
  const float* rstd;
  NormParams norm;
  ConstMatrix grad_sum = {};
  Matrix grad_input = {};
  Matrix grad_input_copy = {};
  ColumnSums grad_norm_weight = {};
  ColumnSums grad_norm_bias = {};
  ColumnSums grad_bias = {};
  // Room for the sums of each segment of each row, if the rows take two passes.
  SegmentSums* segment_sums = nullptr;
  void* queues;  // The memory of StreamingGrid::queues().
  // The most shared memory that a CTA can have. Every GPU from Ampere on has enough.
  int shared_bytes;
  Sequences sequences = {};  // With varlen sequences, other rows are neither read nor written.

  [[nodiscard]] bool needs_grad_input() const {
    return grad_input.data != nullptr || grad_input_copy.data != nullptr || grad_bias.wanted();
  }
};

// Launches one kernel, one more for a second pass, and one more for any column sums.
cudaError_t launch_streaming_backward(const StreamingBackwardParams& params,
                                      const StreamingGrid& shape, cudaStream_t stream);

}  // namespace freenorm::detail
