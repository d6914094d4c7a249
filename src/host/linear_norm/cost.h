// Estimates of run time, good enough to rank the ways to run linear_norm or its backward.
#pragma once

#include "host/linear_norm/planner.h"

namespace freenorm::detail {

double fused_microseconds(const LinearNormProblem& problem, const LinearNormFusedConfig& config);

// The time of the unfused path with cuBLASLt, reduced by a Margin.
double microseconds_to_beat_cublas(const LinearNormProblem& problem, const DeviceFacts& device);

}  // namespace freenorm::detail
