// What the long-KV kernels need to know of a call. Span describes how they see a varlen tensor.
#pragma once

#include "attention/attention_params.h"
#include "attention/long_keys/splits.h"
#include "attention/masks/block_mask.h"
#include "attention/work_tile_list.h"
#include "device/dropout.h"

namespace freenorm::detail {

struct LongKeysParams : AttentionParams {
  Sequences queries;
  Sequences keys;
  WorkTileList work_tiles;
  WindowMask window;  // The mask's rows are the queries.
  int peer_count;
  int q_heads_per_kv_head;  // Above 1 with GQA.
  int tokens;               // The tokens of q in the whole batch.
  BlockMask mask;
  DropoutParams dropout;
  LongSplits splits;
};

struct LongKeysResults : AttentionForwardParams {
  // Only softmax writes `attended` and `lse`. Each is null if it is not wanted.
  Heads attended;
  float* lse;  // [heads, tokens]
  // If these exist, there are no norms or residuals. The kernel then writes only them, and the
  // output's padding.
  SplitParts parts;
};

struct LongKeysGradients {
  // grad_z is the gradient of the attention's output. In this pass, AttentionParams::q maps n.
  CUtensorMap grad_z;
  CUtensorMap grad_n;  // Sums in fp32, [kSpareRows + tokens, heads * head size].
  // grad_q, grad_k and grad_v have null data if they are not wanted. The kernel writes only the
  // padding of grad_q.
  Heads grad_q;
  Heads grad_k;
  Heads grad_v;
  SplitParts grad_k_parts;  // If these exist, the kernel writes only the padding of the two above.
  SplitParts grad_v_parts;
  // Only softmax reads `lse` and `dots`, which are both [heads, tokens].
  const float* lse;
  const float* dots;  // The dot products of grad_z with the attention's output.
  // Zeroed, with kLongWarpGroups counters for each slot. Null if additions may come in any order.
  int* progress;
  bool needs_grad_n;
};

// Each combination of these has a kernel of its own.
struct LongKeysKind {
  DType dtype;
  int head_size;  // One of kHeadSizes.
  bool softmax;
  bool drops;           // Even a branch around dropout would slow the calls that have none.
  bool splits = false;  // Likewise, but only going forward.
};

AttentionKernel long_keys_forward_kernel(LongKeysKind kind);
AttentionKernel long_keys_backward_kernel(LongKeysKind kind);

}  // namespace freenorm::detail
