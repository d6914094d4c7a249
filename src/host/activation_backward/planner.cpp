// Plans an activation's backward pass. The candidates are those of a plain GEMM.
#include "host/activation_backward/planner.h"

#include <algorithm>

#include "host/activation_backward/cost.h"
#include "host/norm_linear/planner.h"
#include "host/runtime/workspace.h"

namespace freenorm::detail {
namespace {

ActivationBackwardChoice fused(const NormLinearProblem& gemm, const GemmConfig& config) {
  return {.plan = config.plan(Path::kOneTile),
          .fused = config,
          .parts = static_cast<int>(ceil_div<std::int64_t>(gemm.m, kWarpRows)),
          .part_columns = config.schedule.column_tiles * config.tile.columns};
}

// The streaming kernel takes one row for each part at a time.
ActivationBackwardChoice streaming(const NormLinearProblem& gemm) {
  constexpr std::int64_t kElementsInFlight = 1 << 21;
  constexpr std::int64_t kMostParts = 4096;  // More parts would be slow to add.
  if (gemm.empty()) {
    return {};
  }
  const auto columns = round_up<std::int64_t>(gemm.n(), 8);
  return {.plan = {},
          .parts = static_cast<int>(
              std::min({gemm.m, ceil_div(kElementsInFlight, columns), kMostParts})),
          .part_columns = static_cast<int>(columns)};
}

ActivationBackwardChoice unfused(const NormLinearProblem& gemm) {
  ActivationBackwardChoice choice = streaming(gemm);
  if (!gemm.empty()) {
    choice.scratch_bytes = cublas_scratch_bytes(gemm.m * choice.part_columns);
  }
  return choice;
}

ActivationBackwardChoice completed(const ActivationBackwardProblem& problem,
                                   ActivationBackwardChoice choice, const char* reason) {
  choice.plan.workspace_bytes = lay_out(problem, choice, nullptr).bytes;
  choice.plan.reason = reason;
  choice.plan.operation = Operation::kLinearActivationBackward;
  return choice;
}

}  // namespace

std::size_t ActivationBackwardChoice::parts_bytes() const {
  return padded(std::int64_t{parts} * part_columns * 4);
}

ActivationBackwardWorkspace lay_out(const ActivationBackwardProblem& problem,
                                    const ActivationBackwardChoice& choice, void* workspace) {
  WorkspaceAllocator parts(workspace);
  const auto of_bias = [&](int index) {
    return index < problem.bias_gradients ? parts.allocate<float>(choice.parts_bytes()) : nullptr;
  };
  return {
      .bias_parts = {of_bias(0), of_bias(1)},
      .queues = parts.allocate_for(choice.fused ? choice.fused->schedule.queues() : WorkQueues{}),
      .scratch = parts.allocate_workspace(choice.scratch_bytes),
      .bytes = parts.used()};
}

ActivationBackwardChoice choose(const ActivationBackwardProblem& problem,
                                const DeviceFacts& whole_device, const PlanRequest& request) {
  const DeviceFacts device = as_requested(whole_device, request);
  const NormLinearProblem& gemm = problem.gemm;
  if (const char* reason = reason_not_to_fuse(request, device, gemm, gemm.unsupported_reason)) {
    return completed(problem, unfused(gemm), reason);
  }
  BestCandidate<ActivationBackwardChoice> best(request);
  for (const GemmConfig& config :
       lazy_candidates(gemm.m, gemm, device, GemmRow<ActivationBackward>::kTiles)) {
    const ActivationBackwardChoice choice = fused(gemm, config);
    best.consider(choice, choice.plan, time_of(problem, choice, {device}));
  }
  const Decision decision = decide(request, best.time(), time_of(problem, unfused(gemm), {device}));
  const auto& winner = best.winner();
  return completed(problem, decision.fuses && winner ? winner->config : unfused(gemm),
                   decision.reason);
}

ActivationBackwardChoice choose_without_gemm(const ActivationBackwardProblem& problem) {
  ActivationBackwardChoice choice =
      completed(problem, streaming(problem.gemm), "there is no GEMM to fuse with");
  choice.plan.operation = Operation::kActivationBackward;
  return choice;
}

}  // namespace freenorm::detail
