// Launches the portable attention kernels, and merges what their splits leave.
#pragma once

#include "host/attention/planning/long_backward_plan.h"
#include "host/attention/planning/planner.h"

namespace freenorm::detail {

void launch_portable(const FlashNormAttentionArguments& arguments, const AttentionConfig& config,
                     const AttentionWorkspace& parts, Stream stream);

void launch_portable(const FlashNormAttentionBackwardArguments& arguments,
                     const AttentionConfig& config, const AttentionWorkspace& parts,
                     const LongBackwardPlan& plan, const LongBackwardPlan::Attention& attention,
                     Stream stream);

}  // namespace freenorm::detail
