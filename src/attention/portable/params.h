// What the portable attention kernels need to know of a call. Span describes how they see a varlen
// tensor.
#pragma once

#include <cuda_runtime_api.h>

#include "attention/attention_params.h"
#include "attention/masks/block_mask.h"
#include "attention/portable/shape.h"
#include "attention/splits.h"
#include "attention/work_tile_list.h"
#include "device/divisor.h"
#include "device/dropout.h"

namespace freenorm::detail {

// The queries' side has n and grad_z, and the keys' side k and v.
struct PortableSide {
  ConstHeads first;
  ConstHeads second;
  Sequences sequences;
};

struct PortableResult {
  Heads view = {};        // Has null data if the result is not wanted.
  SplitParts parts = {};  // If these exist, the kernel writes them and not the view.
};

struct PortableParams {
  PortableSide own;
  PortableSide other;
  WorkTileList work_tiles;
  WindowMask window;  // The mask's rows are the CTA's own.
  BlockMask mask;
  DropoutParams dropout;
  int heads_per_cta;  // Of q. With a norm, these are all.
  Divisor q_heads_per_kv_head;
  int tokens;  // The tokens of q in the whole batch.
  float scale;
  Activation activation;
  bool softmax;
  bool is_on_hopper;
  // The attention, grad_n, or else grad_k and grad_v.
  PortableResult results[2] = {};
  Heads padded[2] = {};  // The kernel zeroes their rows that lie in no sequence.
  // Only softmax has these, which are [heads, tokens]. The forward pass writes the LSE if it is
  // wanted, unless there are splits.
  float* new_lse = nullptr;
  const float* lse = nullptr;
  const float* dots = nullptr;  // The dot products of grad_z with the attention's output.
  NormOptions options = {};     // Going backward, only the inner residual counts.
};

// Only the forward pass has norms.
struct PortableNorms {
  NormParams pre_norm;
  NormParams post_norm;
  Heads normalized;  // These two have null data if they are not wanted.
  Heads attended;
  TokenStatistics<float> statistics;
};

// `ctas` has the parts of all work tiles along x, and the splits along y.
cudaError_t launch_portable_forward(const PortableParams& params, dim3 ctas, cudaStream_t stream,
                                    const PortableNorms& norms);
cudaError_t launch_decode_attention(const PortableParams& params, dim3 ctas, cudaStream_t stream);
cudaError_t launch_query_gradients(const PortableParams& params, dim3 ctas, cudaStream_t stream);
cudaError_t launch_key_gradients(const PortableParams& params, dim3 ctas, cudaStream_t stream);

}  // namespace freenorm::detail
