// Plans linear_norm and its backward: lists the candidates, costs them, and takes the cheapest.
#include "host/linear_norm/planner.h"

#include "gemm/kernel_table.h"
#include "host/linear_norm/cost.h"
#include "host/normalize/planner.h"
#include "host/runtime/workspace.h"

namespace freenorm::detail {
namespace {

Path path_of(Transport transport) {
  switch (transport) {
    case Transport::kNone:
      return Path::kOneTile;
    case Transport::kCluster:
      return Path::kCluster;
    case Transport::kGlobal:
      break;
  }
  return Path::kGlobal;
}

Operation operation_of(const LinearNormProblem& problem) {
  if (problem.is_backward) {
    return Operation::kLinearNormBackward;
  }
  return problem.block ? Operation::kBlock : Operation::kForward;
}

std::span<const TileShape> tiles_for(const LinearNormProblem& problem) {
  if (problem.is_backward) {
    return GemmRow<NormBackward>::kTiles;
  }
  if (problem.block) {
    return GemmRow<Block>::kTiles;
  }
  return GemmRow<PostNorm>::kTiles;
}

// Whether shared memory has room for the mailbox that a cluster's exchange needs.
bool fits_mailbox(const LinearNormProblem& problem, TileShape tile) {
  if (problem.is_backward) {
    return !problem.has_gain || fits_mailbox_and_gain(tile);
  }
  return !(problem.block && problem.block->has_branch_norm) || fits_mailbox_and_branch_norm(tile);
}

LinearNormChoice unfused(const LinearNormProblem& problem, const char* reason) {
  return {{.workspace_bytes = lay_out(unfused_config(problem), nullptr).bytes,
           .reason = reason,
           .operation = operation_of(problem)},
          {}};
}

Plan plan_of(const LinearNormProblem& problem, const LinearNormFusedConfig& config) {
  Plan plan = config.plan(path_of(config.transport));
  plan.operation = operation_of(problem);
  plan.workspace_bytes = lay_out(problem, config, nullptr).bytes;
  return plan;
}

}  // namespace

std::vector<LinearNormFusedConfig> fused_candidates(const LinearNormProblem& problem,
                                                    const DeviceFacts& device) {
  std::vector<LinearNormFusedConfig> candidates;
  for (const TileShape tile : tiles_for(problem)) {
    const auto row_tiles = static_cast<int>(ceil_div<std::int64_t>(problem.m, tile.rows));
    const auto column_tiles = static_cast<int>(ceil_div<std::int64_t>(problem.n, tile.columns));
    if (is_too_thin(tile, problem.n)) {
      continue;
    }
    const auto consider = [&](Transport transport, int cluster_size, ClusterAxis axis) {
      const TileSchedule schedule{row_tiles,    column_tiles, 0,   column_tiles,
                                  cluster_size, axis,         true};
      if (const auto config = fit_to_device(tile, problem.k, schedule, device)) {
        candidates.push_back({*config, transport});
      }
    };
    if (1 < column_tiles && column_tiles <= kMaxClusterSize && fits_mailbox(problem, tile)) {
      consider(Transport::kCluster, column_tiles, ClusterAxis::kColumns);
    }
    const Transport transport = column_tiles == 1 ? Transport::kNone : Transport::kGlobal;
    consider(transport, 1, ClusterAxis::kRows);
    consider(transport, 2, ClusterAxis::kRows);
  }
  return candidates;
}

LinearNormUnfusedConfig unfused_config(const LinearNormProblem& problem) {
  if (problem.empty()) {
    return {};
  }
  const auto columns = round_up<std::int64_t>(problem.n, 8);
  const std::int64_t row_bytes =
      problem.product == UnfusedProduct::kInResult ? 0 : columns * size_of(problem.product_dtype());
  const std::int64_t rows = row_batch_size(problem.m, row_bytes);
  const StreamingGrid most_segments = StreamingGrid::of(rows, problem.n, Access::kElements, 1);
  return {rows, padded(rows * row_bytes), cublas_scratch_bytes(rows * columns),
          problem.is_backward ? segment_sums_bytes(rows, most_segments) : 0,
          problem.is_backward ? padded(WorkQueues::bytes_for(kMostSms)) : 0};
}

LinearNormFusedWorkspace lay_out(const LinearNormProblem& problem,
                                 const LinearNormFusedConfig& config, void* workspace) {
  const std::size_t mailboxes = config.transport == Transport::kGlobal ? config.schedule.ctas() : 0;
  WorkspaceAllocator parts(workspace);
  LinearNormFusedWorkspace layout{
      .queues = parts.allocate_for(config.schedule.queues()),
      .mailboxes = parts.allocate(mailboxes * mailbox_bytes(config.tile.rows))};
  if (problem.block && problem.block->has_dropout) {
    layout.dropout_bits = DropoutBits::of(problem.m, problem.n);
    layout.dropout_bits.data = parts.allocate<std::uint32_t>(padded(layout.dropout_bits.bytes()));
  }
  layout.bytes = parts.used();
  return layout;
}

LinearNormUnfusedWorkspace lay_out(const LinearNormUnfusedConfig& config, void* workspace) {
  WorkspaceAllocator parts(workspace);
  return {.product = parts.allocate(config.product_bytes),
          .scratch = parts.allocate_workspace(config.scratch_bytes),
          .segment_sums = parts.allocate<SegmentSums>(config.segment_sums_bytes),
          .queues = parts.allocate(config.queues_bytes),
          .bytes = parts.used()};
}

LinearNormChoice choose(const LinearNormProblem& problem, const DeviceFacts& whole_device,
                        const PlanRequest& request) {
  const DeviceFacts device = as_requested(whole_device, request);
  if (const char* reason =
          reason_not_to_fuse(request, device, problem, problem.unsupported_reason)) {
    return unfused(problem, reason);
  }
  const std::vector<LinearNormFusedConfig> candidates = fused_candidates(problem, device);
  if (candidates.empty()) {
    return unfused(problem, cannot_fuse(request, "a row needs more than a quarter of the SMs"));
  }
  BestCandidate<LinearNormFusedConfig> best(request);
  for (const LinearNormFusedConfig& config : candidates) {
    best.consider(config, plan_of(problem, config), time_of(problem, config, {device}));
  }
  const Decision decision =
      decide(request, best.time(), time_of(problem, unfused_config(problem), {device}));
  const auto& winner = best.winner();
  if (!decision.fuses || !winner) {
    return unfused(problem, decision.reason);
  }
  LinearNormChoice choice{winner->plan, winner->config};
  choice.plan.reason = decision.reason;
  return choice;
}

}  // namespace freenorm::detail
