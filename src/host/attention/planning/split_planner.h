// How far the long-KV and the decode kernels split their work. Planning is pure, and needs no GPU.
#pragma once

#include "attention/long_keys/splits.h"
#include "freenorm/attention.h"
#include "host/runtime/device_facts.h"

namespace freenorm::detail {

// `moves_work_apart` says that splitting would take norms or residuals out of the kernel.
LongSplits forward_splits(const AttentionInputs& inputs, bool moves_work_apart,
                          const DeviceFacts& device);

int decode_splits(const AttentionInputs& inputs, const DeviceFacts& device);

LongSplits backward_splits(const AttentionInputs& inputs, const DeviceFacts& device);

}  // namespace freenorm::detail
