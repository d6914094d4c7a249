// Chooses how to run an activation's backward pass. The planner is pure, and needs no GPU.
#pragma once

#include <array>

#include "host/activation_backward/problem.h"
#include "host/planner/planning.h"

namespace freenorm::detail {

struct ActivationBackwardChoice {
  Plan plan;
  std::optional<GemmConfig> fused = {};
  int parts = 0;  // The rows in which a kernel leaves partial column sums.
  int part_columns = 0;
  std::size_t scratch_bytes = 0;

  [[nodiscard]] std::size_t parts_bytes() const;
};

// The layout of the workspace.
struct ActivationBackwardWorkspace {
  std::array<float*, 2> bias_parts;  // For each of the problem's bias_gradients, in order.
  void* queues;
  Workspace scratch;  // For cuBLASLt.
  std::size_t bytes;
};

ActivationBackwardWorkspace lay_out(const ActivationBackwardProblem& problem,
                                    const ActivationBackwardChoice& choice, void* workspace);

// Throws if nothing satisfies the request.
ActivationBackwardChoice choose(const ActivationBackwardProblem& problem, const DeviceFacts& device,
                                const PlanRequest& request);

// The streaming kernel alone, which is the same on every GPU.
ActivationBackwardChoice choose_without_gemm(const ActivationBackwardProblem& problem);

}  // namespace freenorm::detail
