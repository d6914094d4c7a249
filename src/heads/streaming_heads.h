// A norm for each head and RoPE, and their backward pass, as kernels of their own. Ampere and
// later.
#pragma once

#include <cuda_runtime_api.h>

#include "device/layout.h"
#include "heads/slice_layout.h"

namespace freenorm::detail {

// output = rope(norm(product + bias)), for the queries and the keys.
struct StreamingHeadsParams {
  struct Part {
    int heads = 0;
    ConstMatrix product = {};  // It has any dtype, and may be the output.
    ConstVector bias = {};     // Has size zero when absent.
    Matrix output = {};
  };

  HeadParams transform;
  int rows;
  Part parts[kTransformedKinds];
  HeadSaves saves;  // For the heads of `parts`. Has null data when absent.
};

cudaError_t launch_streaming_heads(const StreamingHeadsParams& params, cudaStream_t stream);

struct HeadsBackwardParams {
  HeadParams transform;
  HeadGrid grid;
  int rows;
  HeadGradient gradients[kValue + 1];  // One with no heads is all defaults.
  ConstHeadSaves saves;
  HeadParts parts;
};

cudaError_t launch_heads_backward(const HeadsBackwardParams& params, cudaStream_t stream);

// Whether a kernel can take the heads, and read their affines and angles, in chunks.
inline bool suits_chunks(const HeadParams& transform) {
  const auto& [query, key] = transform.norms;
  return has_whole_slices(transform.layout) &&
         allows_chunks(transform.layout.size, query.weight, query.bias, key.weight, key.bias,
                       transform.tables.cos, transform.tables.sin);
}

}  // namespace freenorm::detail
