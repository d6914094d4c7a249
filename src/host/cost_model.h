// Estimates of run time, good enough to rank the ways to run one problem.
#pragma once

#include "host/planner.h"

namespace freenorm::detail {

double fused_microseconds(const Problem& problem, const FusedConfig& config);

double unfused_microseconds(const Problem& problem, const DeviceFacts& device);

}  // namespace freenorm::detail
