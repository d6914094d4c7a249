// The launches of the long-KV or the portable backward pass, and the temporaries between them.
// Planning them is pure, and needs no GPU.
//
//   n      = pre_norm(q)
//   grad_z = the post-norm's backward pass over grad_output
//   grad_n = grad_z, or zero without the inner residual
//   grad_n += the attention's part, which comes with grad_k and grad_v
//   grad_q = the pre-norm's backward pass over grad_n, plus grad_output
#pragma once

#include <optional>
#include <vector>

#include "freenorm/attention_backward.h"
#include "host/attention/head_temporaries.h"
#include "host/normalize/planner.h"

namespace freenorm::detail {

// How the attention leaves grad_n.
enum class GradN : std::uint8_t {
  kSummed,  // The long-KV kernel adds parts to sums in fp32.
  kWhole,   // The portable kernel writes it once, with the inner residual's part, in 16 bits.
};

struct NormBackwardLaunch {
  NormalizeBackwardArguments arguments;
  StreamingConfig config;
  Workspace workspace;
};

// The launches, in the order in which they run. A launch that no wanted gradient needs is absent.
struct LongBackwardPlan {
  // Copies of tensors that the norms cannot take as matrices, and of grad_output into grad_n.
  std::vector<HeadSum> copies;
  std::optional<NormalizeArguments> pre_norm;
  std::optional<NormBackwardLaunch> post_norm_backward;
  std::optional<float*> dots;
  // The memory to clear: any progress counters, and grad_n if no other launch initializes it.
  Workspace zeroed;

  struct Attention {
    ConstHeads n;
    ConstHeads grad_z;
    std::optional<Matrix> grad_n = {};  // The sums, with the spare rows.
    int* progress = nullptr;
    std::optional<Heads> whole_grad_n = {};
    // The kernel zeroes the padding of grad_q, unless a later launch does. A norm skips it.
    Heads padded_grad_q = {};
  };
  std::optional<Attention> attention;

  std::optional<NormBackwardLaunch> pre_norm_backward;
  std::optional<HeadSum> to_grad_q;
  std::size_t workspace_bytes = 0;
};

// The workspace may be null, to find its size. `splits` are the long-KV kernel's.
LongBackwardPlan long_backward_plan(const FlashNormAttentionBackwardArguments& arguments,
                                    GradN grad_n, const DeviceFacts& device, void* workspace,
                                    int splits = 1);

}  // namespace freenorm::detail
