// normalize, normalize_backward and fold_backward. See host/planner/operation.h.
#pragma once

#include "host/normalize/planner.h"
#include "host/planner/operation.h"

namespace freenorm::detail {

// normalize and dropout_factors have no plan.
void validate(const NormalizeArguments& arguments);
void validate(const Dropout& dropout, const Matrix& factors);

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
