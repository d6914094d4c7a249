// normalize, normalize_backward and fold_backward. See host/planner/operation.h.
#pragma once

#include "host/normalize/planner.h"
#include "host/planner/operation.h"

namespace freenorm::detail {

void validate(const NormalizeArguments& arguments);  // normalize has no plan.

void validate(const NormalizeBackwardArguments& arguments, Purpose purpose);
StreamingConfig prepare(const NormalizeBackwardArguments& arguments, Purpose purpose,
                        const Site& site);
void launch(const NormalizeBackwardArguments& arguments, const StreamingConfig& prepared,
            Workspace workspace, const Site& site);

void validate(const FoldBackwardArguments& arguments, Purpose purpose);
StreamingConfig prepare(const FoldBackwardArguments& arguments, Purpose purpose, const Site& site);
void launch(const FoldBackwardArguments& arguments, const StreamingConfig& prepared,
            Workspace workspace, const Site& site);

}  // namespace freenorm::detail
