// Streaming kernels over tensors that are shaped like q or k, with any strides that suit a tensor
// map.
#pragma once

#include <cuda_runtime_api.h>

#include "attention/splits.h"
#include "device/sequences.h"
#include "freenorm/attention.h"

namespace freenorm::detail {

// `sum = a + b` in any dtypes, and zero outside any varlen sequences. With null data, b is absent.
cudaError_t launch_add_heads(const Heads& sum, const ConstHeads& a, const ConstHeads& b,
                             const Sequences& sequences, cudaStream_t stream);

// Writes the dot product of a and b in each head of each token, as [heads, tokens].
cudaError_t launch_dot_heads(float* dots, const ConstHeads& a, const ConstHeads& b,
                             cudaStream_t stream);

struct SplitMerge {
  Heads result;  // Its rows outside any varlen sequences are left as they are.
  SplitParts parts = {};
  Sequences sequences;
  // Only softmax has these two.
  float rate = 1;
  float* lse = nullptr;  // Null if it is not wanted.
};

cudaError_t launch_merge_splits(const SplitMerge& merge, bool is_on_hopper, cudaStream_t stream);

}  // namespace freenorm::detail
