// Runs norm_linear as it was planned.
#pragma once

#include "host/norm_linear/planner.h"

namespace freenorm::detail {

// The call must be valid, and have something to compute.
void launch_norm_linear(const NormLinearArguments& arguments, const NormLinearProblem& problem,
                        const NormLinearChoice& choice, Workspace workspace, Stream stream);

}  // namespace freenorm::detail
