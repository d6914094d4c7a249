// The estimated time of each way to run norm_linear, in cycles.
#pragma once

#include "host/cost/model.h"
#include "host/norm_linear/planner.h"

namespace freenorm::detail {

double time_of(const NormLinearProblem& problem, const GemmConfig& lazy, const CostModel& model);
double time_of(const NormLinearProblem& problem, const DecodeShape& shape, const CostModel& model);
// The time is infinite if the configuration needs cuBLASLt, and that cannot take the call.
double time_of(const NormLinearProblem& problem, const NormThenGemmConfig& config,
               const CostModel& model);
double time_of(const NormLinearProblem& problem, const NormLinearChoice& choice,
               const CostModel& model);

}  // namespace freenorm::detail
