// Chooses how to run linear_activation_backward. The planner is pure, and needs no GPU.
#pragma once

#include "host/gemm/problem.h"
#include "host/planner/planning.h"

namespace freenorm::detail {

// The workspace holds the parts of each bias's gradient, and then any scratch for cuBLASLt.
struct ActivationBackwardChoice {
  Plan plan;
  std::optional<GemmConfig> fused = {};
  int parts = 0;  // The rows in which a kernel leaves partial column sums.
  int part_columns = 0;
  std::size_t scratch_bytes = 0;

  [[nodiscard]] std::size_t parts_bytes() const;
};

// Throws if nothing satisfies the request.
ActivationBackwardChoice choose(const ActivationBackwardProblem& problem, const DeviceFacts& device,
                                const PlanRequest& request);

}  // namespace freenorm::detail
