// The norm's backward pass, as a part of another operation.
#pragma once

#include "device/sequences.h"
#include "host/normalize/planner.h"

namespace freenorm::detail {

// The arguments must be valid, and have none of a block's options. With varlen `sequences`, the
// kernel skips the rows that lie outside them all.
void launch_norm_backward(const NormalizeBackwardArguments& arguments,
                          const StreamingConfig& config, const Sequences& sequences,
                          Workspace workspace, Stream stream);

}  // namespace freenorm::detail
