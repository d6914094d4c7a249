// Hands what attention's forward pass wrote on to its backward pass.
#pragma once

#include "freenorm/attention_backward.h"

namespace freenorm::detail {

// The output stands in for its own gradient. No gradient is asked for yet.
inline FlashNormAttentionBackwardArguments backward_after(
    const FlashNormAttentionArguments& forward) {
  return {.inputs = forward.inputs,
          .norms = forward.norms,
          .grad_output = forward.output,
          .normalized = forward.normalized,
          .pre_mean = forward.pre_mean,
          .pre_rstd = forward.pre_rstd,
          .post_rstd = forward.post_rstd,
          .gradients = {},
          .attended = forward.attended,
          .log_sums = forward.log_sums};
}

}  // namespace freenorm::detail
