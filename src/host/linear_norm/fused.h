// The two fused kernels of linear_norm.
#pragma once

#include "host/linear_norm/planner.h"

namespace freenorm::detail {

void launch_post_norm(const LinearNormArguments& arguments, const LinearNormFusedConfig& config,
                      const LinearNormFusedWorkspace& parts, Stream stream);
void launch_block(const LinearNormArguments& arguments, const LinearNormFusedConfig& config,
                  const LinearNormFusedWorkspace& parts, Stream stream);

}  // namespace freenorm::detail
