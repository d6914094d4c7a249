// linear_norm and linear_norm_backward. See host/planner/operation.h.
#pragma once

#include "host/gemm/prepared.h"
#include "host/linear_norm/cost.h"
#include "host/linear_norm/planner.h"

namespace freenorm::detail {

using PreparedLinearNorm = PreparedGemm<LinearNormProblem, LinearNormChoice>;

void validate(const LinearNormArguments& arguments, Purpose purpose);
PreparedLinearNorm prepare(const LinearNormArguments& arguments, Purpose purpose, const Site& site);
void launch(const LinearNormArguments& arguments, const PreparedLinearNorm& prepared,
            Workspace workspace, const Site& site);

void validate(const LinearNormBackwardArguments& arguments, Purpose purpose);
PreparedLinearNorm prepare(const LinearNormBackwardArguments& arguments, Purpose purpose,
                           const Site& site);
void launch(const LinearNormBackwardArguments& arguments, const PreparedLinearNorm& prepared,
            Workspace workspace, const Site& site);

}  // namespace freenorm::detail
