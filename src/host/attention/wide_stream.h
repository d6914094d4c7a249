// flash_norm_attention on an fp32 residual stream, for PyTorch's autocast.
//
// The arguments are those of the public operations, but q and its gradient are fp32, and the output
// and its gradient may be fp32. All four must satisfy is_matrix. Only the attention's operands and
// its result are rounded. The backward pass always needs `attended`, but nothing that the norms
// saved.
#pragma once

#include "host/attention/operation.h"

namespace freenorm::detail {

// Types of their own select the overloads below. See host/planner/operation.h.
struct WideAttentionArguments : FlashNormAttentionArguments {};
struct WideAttentionBackwardArguments : FlashNormAttentionBackwardArguments {};

struct PreparedWideAttention {
  Plan plan;
  AttentionConfig gdpa;  // The attention between the passes.
};

PreparedWideAttention prepare(const WideAttentionArguments& arguments, Purpose purpose,
                              const Site& site);
void launch(const WideAttentionArguments& arguments, const PreparedWideAttention& prepared,
            Workspace workspace, const Site& site);

PreparedWideAttention prepare(const WideAttentionBackwardArguments& arguments, Purpose purpose,
                              const Site& site);
void launch(const WideAttentionBackwardArguments& arguments, const PreparedWideAttention& prepared,
            Workspace workspace, const Site& site);

}  // namespace freenorm::detail
