// The estimated time of each way to run linear_norm or its backward, in cycles.
#pragma once

#include "host/cost/model.h"
#include "host/linear_norm/planner.h"

namespace freenorm::detail {

double time_of(const LinearNormProblem& problem, const LinearNormFusedConfig& config,
               const CostModel& model);
double time_of(const LinearNormProblem& problem, const LinearNormUnfusedConfig& config,
               const CostModel& model);
double time_of(const LinearNormProblem& problem, const LinearNormChoice& choice,
               const CostModel& model);

}  // namespace freenorm::detail
