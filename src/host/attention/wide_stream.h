// flash_norm_attention on an fp32 residual stream, for PyTorch's autocast.
//
// These are like the public functions, but q and its gradient are fp32, and so may the output and
// its gradient be. Each of those four is_matrix. Only the attention's operands and its result
// are rounded. The backward pass always needs `attended`, and nothing of the norms.
#pragma once

#include "freenorm/attention_backward.h"

namespace freenorm::detail {

Status plan_wide_attention(const FlashNormAttentionArguments& arguments, Plan& plan);
Status wide_attention(const FlashNormAttentionArguments& arguments, Workspace workspace,
                      Stream stream);

Status plan_wide_attention_backward(const FlashNormAttentionBackwardArguments& arguments,
                                    Plan& plan);
Status wide_attention_backward(const FlashNormAttentionBackwardArguments& arguments,
                               Workspace workspace, Stream stream);

}  // namespace freenorm::detail
