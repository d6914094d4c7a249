// linear_activation_backward and activation_backward. See host/planner/operation.h.
#pragma once

#include "host/activation_backward/cost.h"
#include "host/activation_backward/planner.h"
#include "host/gemm/prepared.h"

namespace freenorm::detail {

using PreparedActivationBackward =
    PreparedGemm<ActivationBackwardProblem, ActivationBackwardChoice>;

void validate(const LinearActivationBackwardArguments& arguments, Purpose purpose);
PreparedActivationBackward prepare(const LinearActivationBackwardArguments& arguments,
                                   Purpose purpose, const Site& site);
void launch(const LinearActivationBackwardArguments& arguments,
            const PreparedActivationBackward& prepared, Workspace workspace, const Site& site);

void validate(const ActivationBackwardArguments& arguments, Purpose purpose);
PreparedActivationBackward prepare(const ActivationBackwardArguments& arguments, Purpose purpose,
                                   const Site& site);
void launch(const ActivationBackwardArguments& arguments,
            const PreparedActivationBackward& prepared, Workspace workspace, const Site& site);

}  // namespace freenorm::detail
