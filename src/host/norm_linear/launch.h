// Runs norm_linear as it was planned.
#pragma once

#include "host/norm_linear/planner.h"

namespace freenorm::detail {

// The call is valid, and has something to compute.
void launch_norm_linear(const NormLinearArguments& arguments, const NormLinearProblem& problem,
                        const NormLinearChoice& choice, Workspace workspace, Stream stream);

}  // namespace freenorm::detail
