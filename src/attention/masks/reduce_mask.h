// Turns a boolean mask into the format of block_mask.h.
#pragma once

#include <cuda_runtime_api.h>

#include "attention/masks/block_mask.h"

namespace freenorm::detail {

// The mask is not empty.
cudaError_t launch_reduce_mask(const AttentionMask& mask, const BlockMask& reduced,
                               cudaStream_t stream);

}  // namespace freenorm::detail
