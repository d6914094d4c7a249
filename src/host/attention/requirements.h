// What the attention kernels need of a valid call. Each check throws kUnsupported, with the cause.
#pragma once

#include "freenorm/attention_backward.h"
#include "host/runtime/device_facts.h"

namespace freenorm::detail {

void require_kernel(const FlashNormAttentionArguments& arguments, const DeviceFacts& device);
void require_kernel(const FlashNormAttentionBackwardArguments& arguments,
                    const DeviceFacts& device);

// Checks the limits that let the long-KV kernels count in 32 bits.
void require_countable(const AttentionInputs& inputs);

}  // namespace freenorm::detail
