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

// Throws, since no kernel matches the request.
[[noreturn]] void refuse(const AttentionInputs& inputs, const DeviceFacts& device);

// Whether the planner may run the norms as kernels of their own.
bool leaves_the_path_open(const PlanRequest& request);

// Whether the kernel has more to do than a split can, which has only a part of each row.
bool needs_whole_rows(const FlashNormAttentionArguments& arguments);

}  // namespace freenorm::detail
