// The backward pass of attention, where the planner has chosen the long-KV kernel.
#pragma once

#include "host/attention/planning/long_backward_plan.h"
#include "host/attention/planning/planner.h"

namespace freenorm::detail {

void launch_long_backward(const FlashNormAttentionBackwardArguments& arguments,
                          const AttentionConfig& config, const AttentionWorkspace& parts,
                          const LongBackwardPlan& plan, Stream stream);

}  // namespace freenorm::detail
