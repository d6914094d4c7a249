// What the long-KV kernels need to know of a call. They see every packed tensor as Span says.
#pragma once

#include "attention/attention_params.h"
#include "attention/long_keys/work_tile_list.h"

namespace freenorm::detail {

struct LongKeysParams : AttentionParams {
  Sequences queries;
  Sequences keys;
  WorkTileList work_tiles;
  int* queue;         // Zeroed. See DynamicTileScheduler.
  WindowMask window;  // Its rows are the queries.
  int peer_count;
  int q_heads_per_kv_head;  // How many heads of q share one of k.
  int tokens;               // Of q, in all.
};

struct LongKeysResults : AttentionForwardParams {
  Heads attended;  // These two are softmax's. With null data, they are not wanted.
  float* lse;      // [heads, tokens]
};

struct LongKeysGradients {
  CUtensorMap grad_z;  // Of the attention's output. The block's q is n.
  CUtensorMap grad_n;  // Sums in fp32, [kSpareRows + tokens, heads * head size].
  Heads grad_q;        // Only for its padding. Like the next two, with null data if not wanted.
  Heads grad_k;
  Heads grad_v;
  const float* lse;   // Softmax's, like the next: [heads, tokens].
  const float* dots;  // Of grad_z with the attention's output.
  int* progress;      // Zeroed, with kLongWarpGroups for each slot. Null if any order will do.
  bool needs_grad_n;
};

// What has a kernel of its own.
struct LongKeysKind {
  DType dtype;
  int head_size;
  bool softmax;
};

AttentionKernel long_keys_forward_kernel(LongKeysKind kind);
AttentionKernel long_keys_backward_kernel(LongKeysKind kind);

}  // namespace freenorm::detail
