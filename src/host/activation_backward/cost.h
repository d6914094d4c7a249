// The estimated time of each way to run linear_activation_backward, in cycles.
#pragma once

#include "host/activation_backward/planner.h"
#include "host/cost/model.h"

namespace freenorm::detail {

// The time is infinite if the choice needs cuBLASLt, and that cannot take the call.
double time_of(const ActivationBackwardProblem& problem, const ActivationBackwardChoice& choice,
               const CostModel& model);

}  // namespace freenorm::detail
