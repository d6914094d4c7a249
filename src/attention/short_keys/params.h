// What the short-KV kernels need to know of a call.
#pragma once

#include <cuda_runtime_api.h>

#include "attention/attention_params.h"
#include "attention/short_keys/schedule.h"
#include "attention/short_keys/shape.h"

namespace freenorm::detail {

struct ShortKeysParams : AttentionParams {
  AttentionSchedule schedule;
};

AttentionKernel short_keys_forward_kernel(DType dtype);

// The gradient of K or of V.
struct KeyGradient {
  Heads view;    // With null data if it is not wanted.
  float* parts;  // See part_of.

  [[nodiscard]] FREENORM_HOST_DEVICE bool wanted() const { return view.data != nullptr; }

  // A team that has only a piece of a sequence leaves its sum in fp32, as a packed matrix. That can
  // be its first piece and its last, of which only the last starts its sequence.
  [[nodiscard]] FREENORM_HOST_DEVICE float* part_of(int cta, bool starts_sequence) const {
    const std::int64_t part = cta * kKeyPartsPerCta + (starts_sequence ? 1 : 0);
    return parts + part * kKeyPartElements;
  }
};

struct ShortKeysGradients {
  CUtensorMap grad_output;  // In boxes, like the next.
  CUtensorMap normalized;
  Heads grad_q;  // With null data if it is not wanted.
  KeyGradient grad_k;
  KeyGradient grad_v;
  TokenStatistics<const float> statistics;
  // Each warp's column sums, in kWarpsPerGroup rows for each team. Null where not wanted.
  float* pre_gain_parts;
  float* pre_bias_parts;
  float* post_gain_parts;
  bool needs_grad_n;      // The gradient of the pre-norm's output.
  bool needs_pre_affine;  // To apply its gain, or for the gradient of either parameter.

  [[nodiscard]] FREENORM_HOST_DEVICE bool needs_grad_q() const { return grad_q.data != nullptr; }
};

AttentionKernel short_keys_backward_kernel(DType dtype);

// After that kernel: adds up the parts of each sequence that teams shared, in the order of the
// teams, and zeroes the gradients of sequences that are empty.
cudaError_t launch_finish_key_gradients(const AttentionSchedule& schedule,
                                        const KeyGradient& grad_k, const KeyGradient& grad_v,
                                        cudaStream_t stream);

}  // namespace freenorm::detail
