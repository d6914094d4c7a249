// What the short-KV kernels need to know of a call.
#pragma once

#include <cuda_runtime_api.h>

#include "attention/attention_params.h"
#include "attention/short_keys/schedule.h"
#include "attention/short_keys/shape.h"

namespace freenorm::detail {

struct ShortKeysParams : AttentionParams {
  AttentionSchedule schedule;
  int kv_blocks;
};

// Each combination of these has a kernel of its own. Even the branches around what a call lacks
// would slow it.
struct ShortKeysKind {
  DType dtype;
  bool is_bare = false;  // See NormOptions::is_bare_block. Nor is any parameter's gradient wanted.
  bool has_kv_blocks = false;  // There are several. Only the backward kernel takes that.
};

AttentionKernel short_keys_forward_kernel(ShortKeysKind kind);

// The gradient of K or of V.
struct KeyGradient {
  Heads view;    // Has null data if it is not wanted.
  float* parts;  // See part_of.

  [[nodiscard]] FREENORM_HOST_DEVICE bool wanted() const { return view.data != nullptr; }

  // A stretch that has only a segment of a sequence leaves its sum in fp32, as a contiguous matrix.
  // That can happen in its first segment and in its last, and only the last of those starts its
  // sequence. `head` counts the heads of all the stretches.
  [[nodiscard]] FREENORM_HOST_DEVICE float* part_of(int head, bool starts_sequence) const {
    const std::int64_t part = head * kKeyPartsPerHead + (starts_sequence ? 1 : 0);
    return parts + part * key_part_elements(view.tokens);
  }
};

struct ShortKeysGradients {
  // The maps of grad_output and `normalized` move one box at a time.
  CUtensorMap grad_output;
  CUtensorMap normalized;
  Heads grad_q;  // Has null data if it is not wanted.
  KeyGradient grad_k;
  KeyGradient grad_v;
  TokenStatistics<const float> statistics;
  // Each warp's column sums, in kWarpsPerGroup rows for each slice. A pointer is null if its
  // gradient is not wanted.
  float* pre_gain_parts;
  float* pre_bias_parts;
  float* post_gain_parts;
  bool needs_grad_n;      // The gradient of n, the pre-norm's output, is needed.
  bool needs_pre_affine;  // The pre-norm has a gain, or a parameter's gradient is wanted.

  [[nodiscard]] FREENORM_HOST_DEVICE bool needs_grad_q() const { return grad_q.data != nullptr; }
};

AttentionKernel short_keys_backward_kernel(ShortKeysKind kind);

// Runs after the backward kernel. Adds up the parts of each sequence that was split among
// stretches, in their order, and zeroes the gradients of sequences that are empty.
cudaError_t launch_finish_key_gradients(const AttentionSchedule& schedule,
                                        const KeyGradient& grad_k, const KeyGradient& grad_v,
                                        cudaStream_t stream);

}  // namespace freenorm::detail
