// Generalized dot-product attention (GDPA), alone or with the norms and the residuals around it.
//
// The kernels need a head size that is a multiple of 8 up to 256, and data and strides that are
// multiples of 16 bytes. Otherwise a call returns kUnsupported, and says why. Hopper has kernels of
// its own for heads up to 128. Decoding, Path::kPortable and all else take the portable kernels.
//
// Each operation has a function that finds its plan and its workspace for the stream's SMs.
// Planning reads no tensor: of each pointer, only the alignment counts, and null passes as aligned.
// The operation itself is enqueued on `stream`. It neither allocates device memory nor waits, and
// can be captured in a graph, and a replay reads the offsets afresh. Outputs overlap nothing.
#pragma once

#include <cstdint>
#include <optional>
#include <type_traits>

#include "freenorm/activation.h"
#include "freenorm/attention_mask.h"
#include "freenorm/dropout.h"
#include "freenorm/norm.h"
#include "freenorm/plan.h"
#include "freenorm/status.h"
#include "freenorm/views.h"

namespace freenorm {

// A view of [batch, tokens, heads, head_size]. A head's elements are adjacent. Strides count
// elements.
template <class Void>
struct BasicHeads {
  Void* data = nullptr;
  DType dtype = DType::kBFloat16;
  std::int64_t batch = 0;
  std::int64_t tokens = 0;
  std::int64_t heads = 0;
  std::int64_t head_size = 0;
  std::int64_t head_stride = head_size;
  std::int64_t token_stride = heads * head_stride;
  std::int64_t batch_stride = tokens * token_stride;

  template <class Const>
    requires std::is_same_v<Const, const Void>
  constexpr operator BasicHeads<Const>() const {
    return {data, dtype, batch, tokens, heads, head_size, head_stride, token_stride, batch_stride};
  }
};

using Heads = BasicHeads<void>;
using ConstHeads = BasicHeads<const void>;

enum class IndexType : std::uint8_t { kInt32, kInt64 };

// The boundaries of varlen sequences, in device memory: the token at which each sequence starts,
// and then the end of the last sequence. If the offsets decrease or leave their tensor, the results
// are unspecified, but no access leaves a tensor.
struct Offsets {
  const void* data = nullptr;
  IndexType type = IndexType::kInt32;
  std::int64_t size = 0;
};

// A sliding window: how many keys a query sees on each side of its own position. A sequence's last
// query stands at its last key. A key outside the window contributes nothing.
struct Window {
  static constexpr std::int64_t kUnbounded = -1;

  std::int64_t left = kUnbounded;
  std::int64_t right = kUnbounded;
};

inline constexpr Window kCausal{.right = 0};

// For each sequence and head, the attention is  activation(scale * q @ k.T) @ v.
//
// All tensors have one dtype, bf16 or fp16. With offsets (varlen), a tensor is packed into a batch
// of 1. The output is zero in the tokens that belong to no sequence. H_k divides H, and consecutive
// heads of q share one head of k (GQA). Queries that all sequences share have a batch stride of
// zero.
struct AttentionInputs {
  ConstHeads q = {};                      // [B, L, H, D], or [1, tokens, H, D]
  ConstHeads k = {};                      // [B, keys, H_k, D], or [1, all keys, H_k, D]
  ConstHeads v = {};                      // Has the shape of k.
  std::optional<Offsets> q_offsets = {};  // [B + 1]
  Activation activation = Activation::kGeluTanh;
  std::optional<float> scale = {};        // The default is D^-0.5.
  std::optional<Offsets> k_offsets = {};  // [B + 1]
  Window window = {};
  // Applies softmax to the scaled scores. `activation` must then be kNone. The attention of a query
  // that sees no key is zero.
  bool softmax = false;
  // Hides more keys, as the window does. It cannot go with offsets.
  std::optional<ReducedMask> mask = {};
  // Applies to the activation's or softmax's results, with a counter of its own. Let i and j be the
  // indices of a query and a key, less the lengths of their sequences. The counter is (the head,
  // i & ~8, the token of the sequence's first query, j & ~9), and of its eight numbers the pair has
  // number (j & 8) / 2 + (i & 8) / 4 + (j & 1).
  Dropout dropout = {};
};

struct GdpaArguments {
  AttentionInputs inputs = {};
  Heads output = {};  // Has the shape of q.
  PlanRequest request = {};
  // The LSE, which softmax's backward pass needs: log2 of the sum of each query's exponentials, in
  // fp32, laid out as [H, all tokens of q]. It is -infinity for a query that sees no key.
  std::optional<Vector> log_sums = {};
};

Status plan_gdpa(const GdpaArguments& arguments, Plan& plan, Stream stream = nullptr);
Status gdpa(const GdpaArguments& arguments, Workspace workspace, Stream stream);

// The norms and the residuals around the attention. A norm spans all heads of a token, so its
// parameters are [H * D].
struct AttentionNorms {
  std::optional<Norm> pre_norm = Norm{.kind = NormKind::kLayer};
  // `post_norm` must be an RMSNorm with no bias.
  std::optional<Norm> post_norm = Norm{.kind = NormKind::kRms};
  bool inner_residual = true;
  bool outer_residual = true;
};

// n = pre_norm(q);  output = post_norm(gdpa(n, k, v) + n) + q
struct FlashNormAttentionArguments {
  AttentionInputs inputs = {};
  AttentionNorms norms = {};
  Heads output = {};  // Has the shape of q.
  // The backward pass needs `normalized`, `pre_mean`, `pre_rstd` and `post_rstd`. Each may be
  // present only with the norm that it comes from. The vectors have an fp32 value for each token of
  // q. Their tokens outside any sequence are unspecified.
  std::optional<Heads> normalized = {};  // The post-norm's output, before its gain.
  std::optional<Vector> pre_mean = {};   // Zero for an RMSNorm.
  std::optional<Vector> pre_rstd = {};
  std::optional<Vector> post_rstd = {};
  PlanRequest request = {};
  // The backward pass of softmax also needs `attended` and `log_sums`. They may be present only
  // with softmax.
  std::optional<Heads> attended = {};   // gdpa(n, k, v)
  std::optional<Vector> log_sums = {};  // The LSE, as in GdpaArguments.
};

Status plan_flash_norm_attention(const FlashNormAttentionArguments& arguments, Plan& plan,
                                 Stream stream = nullptr);
Status flash_norm_attention(const FlashNormAttentionArguments& arguments, Workspace workspace,
                            Stream stream);

}  // namespace freenorm
