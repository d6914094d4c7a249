// flash_norm_attention on an fp32 residual stream, for PyTorch's autocast.
//
// The functions here take the arguments of their public namesakes, but q and its gradient are fp32,
// and the output and its gradient may be fp32. All four must satisfy is_matrix. Only the
// attention's operands and its result are rounded. The backward pass always needs `attended`, but
// nothing that the norms saved.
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
