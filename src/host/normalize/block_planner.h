// Lays out normalize_backward for a call with a block's options. It is pure, and needs no GPU.
#pragma once

#include "host/normalize/planner.h"
#include "streaming/block/block_backward_params.h"

namespace freenorm::detail {

// Whether the call needs the kernel of block_backward.h, and not that of a plain norm.
bool has_block_options(const NormalizeBackwardArguments& arguments);

StreamingConfig block_config(const NormalizeBackwardArguments& arguments,
                             const DeviceFacts& device);

// `workspace` has the size of the plan of `config`.
BlockBackwardParams block_params(const NormalizeBackwardArguments& arguments,
                                 const StreamingConfig& config, void* workspace);

}  // namespace freenorm::detail
