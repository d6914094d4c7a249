// heads_backward, and the checks of a HeadTransform. See host/planner/operation.h.
#pragma once

#include "host/heads/planner.h"
#include "host/planner/operation.h"

namespace freenorm::detail {

struct PreparedHeadsBackward {
  Plan plan;
};

void validate(const HeadsBackwardArguments& arguments, Purpose purpose);
PreparedHeadsBackward prepare(const HeadsBackwardArguments& arguments, Purpose purpose,
                              const Site& site);
void launch(const HeadsBackwardArguments& arguments, const PreparedHeadsBackward& prepared,
            Workspace workspace, const Site& site);

// Checks `heads` and `head_saves`, in a call whose other arguments are valid.
void validate_heads(const NormLinearArguments& arguments, const Checker& check);

}  // namespace freenorm::detail
