// norm_linear and fold. See host/planner/operation.h.
#pragma once

#include "host/gemm/prepared.h"
#include "host/norm_linear/cost.h"
#include "host/norm_linear/planner.h"

namespace freenorm::detail {

using PreparedNormLinear = PreparedGemm<NormLinearProblem, NormLinearChoice>;

void validate(const NormLinearArguments& arguments, Purpose purpose);
PreparedNormLinear prepare(const NormLinearArguments& arguments, Purpose purpose, const Site& site);
void launch(const NormLinearArguments& arguments, const PreparedNormLinear& prepared,
            Workspace workspace, const Site& site);

void validate(const FoldArguments& arguments);  // fold has no plan.

}  // namespace freenorm::detail
