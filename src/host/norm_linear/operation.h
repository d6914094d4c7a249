// norm_linear and fold. See host/planner/operation.h.
#pragma once

#include "host/gemm/prepared.h"
#include "host/norm_linear/planner.h"

namespace freenorm::detail {

using PreparedNormLinear = PreparedGemm<NormLinearProblem, NormLinearChoice>;

void validate(const NormLinearArguments& arguments, Purpose purpose);
PreparedNormLinear prepare(const NormLinearArguments& arguments, Purpose purpose);
void launch(const NormLinearArguments& arguments, const PreparedNormLinear& prepared,
            Workspace workspace, Stream stream);

void validate(const FoldArguments& arguments);  // fold has no plan.

}  // namespace freenorm::detail
