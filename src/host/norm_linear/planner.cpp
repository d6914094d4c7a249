// Plans norm_linear: lists the candidates, costs them, and takes the cheapest.
#include "host/norm_linear/planner.h"

#include <algorithm>

#include "device/linear_table.h"
#include "host/norm_linear/cost.h"
#include "host/runtime/errors.h"
#include "host/runtime/workspace.h"

namespace freenorm::detail {
namespace {

// Chooses the number of stages. Many stages keep the weights coming while x is measured. Otherwise
// they only let some SMs get ahead, and leave too few at the end to keep DRAM busy. Fails if not
// even the fewest fit.
std::optional<DecodeShape> with_stages(DecodeShape shape) {
  constexpr int kFewestStages = 2;
  constexpr int kBytesInFlight = 72 * 1024;
  const int enough = ceil_div(kBytesInFlight, DecodeShape::kWarpGroups * shape.weight_box_bytes());
  for (shape.stages = shape.measures_first()
                          ? DecodeShape::kMaxStages
                          : std::clamp(enough, kFewestStages, DecodeShape::kMaxStages);
       shape.stages >= kFewestStages; --shape.stages) {
    if (shape.shared_bytes() <= kMaxSharedBytes) {
      return shape;
    }
  }
  return std::nullopt;
}

struct NormThenGemm {
  NormLinearChoice choice;
  double time;
};

std::int64_t normalized_row_bytes(const NormLinearProblem& problem) {
  return problem.skips_norm ? 0 : round_up<std::int64_t>(problem.k, 8) * 2;
}

std::size_t rest_bytes(const NormLinearProblem& problem, std::int64_t rows) {
  return problem.splits_norm ? padded(rows * std::int64_t{sizeof(RowScaling)}) : 0;
}

std::int64_t factor_row_bytes(const NormLinearProblem& problem) {
  return problem.is_gated && !problem.saves_preactivations
             ? round_up<std::int64_t>(problem.widths.front(), 8) * 2
             : 0;
}

std::int64_t angle_bytes_for(const NormLinearProblem& problem, std::int64_t rows) {
  const auto& heads = problem.heads;
  return heads ? angle_bytes(heads->layout, angle_blocks(rows, heads->period)) : 0;
}

NormThenGemm with_cublas(const NormLinearProblem& problem, const DeviceFacts& device) {
  const auto widest = round_up<std::int64_t>(std::ranges::max(problem.widths), 8);
  const std::int64_t normalized_row = normalized_row_bytes(problem);
  const std::int64_t product_row = problem.has_fp32_product(true) ? widest * 4 : 0;
  const std::int64_t rows =
      row_batch_size(problem.m, normalized_row + product_row + factor_row_bytes(problem));
  const NormThenGemmConfig config{.row_batch_size = rows,
                                  .normalized_bytes = padded(rows * normalized_row),
                                  .rest_bytes = rest_bytes(problem, rows),
                                  .product_bytes = padded(rows * product_row),
                                  .factor_bytes = padded(rows * factor_row_bytes(problem)),
                                  .scratch_bytes = cublas_scratch_bytes(rows * widest)};
  return {{{.workspace_bytes = lay_out(config, nullptr).bytes}, config},
          time_of(problem, config, {device})};
}

// The tiles of the kernels that multiply rows which are normalized already.
std::vector<TileShape> plain_tiles(const NormLinearProblem& problem) {
  if (problem.heads) {
    std::vector<TileShape> tiles;
    std::ranges::copy_if(
        GemmRow<TransformHeads>::kTiles, std::back_inserter(tiles),
        [&](TileShape tile) { return tile.columns >= problem.heads->layout.size; });
    return tiles;
  }
  if (problem.adds_residual) {
    return {GemmRow<Residual>::kTiles.begin(), GemmRow<Residual>::kTiles.end()};
  }
  std::vector<TileShape> tiles(GemmRow<PreNorm>::kTiles.begin(), GemmRow<PreNorm>::kTiles.end());
  std::ranges::copy(GemmRow<Activate>::kTiles, std::back_inserter(tiles));
  return tiles;
}

// Our own GEMM takes several linears, any bias and the activation in one launch. A request for the
// unfused path gets it only by naming a tile, and otherwise gets what other GPUs do. Only the
// pass after cuBLASLt can finish a SplitNorm.
NormThenGemm best_norm_then_gemm(const NormLinearProblem& problem, const DeviceFacts& device,
                                 const PlanRequest& request) {
  const NormThenGemm cublas = with_cublas(problem, device);
  const bool is_requested = request.path == Path::kUnfused && request.tile_rows > 0;
  if (device.why_no_kernels(problem.dtype) != nullptr || problem.unsupported_reason != nullptr ||
      problem.splits_norm || (problem.heads && !problem.heads->suits_gemm) ||
      (request.path == Path::kUnfused && !is_requested)) {
    return cublas;
  }
  const std::int64_t angle_row = angle_bytes_for(problem, kWarpRows) / kWarpRows;
  const std::int64_t rows = row_batch_size(problem.m, normalized_row_bytes(problem) + angle_row);
  BestCandidate<NormThenGemmConfig> best(request);
  for (const GemmConfig& gemm : lazy_candidates(rows, problem, device, plain_tiles(problem))) {
    const NormThenGemmConfig config{
        .row_batch_size = rows,
        .gemm = gemm,
        .normalized_bytes = padded(rows * normalized_row_bytes(problem)),
        .angle_bytes = padded(angle_bytes_for(problem, rows))};
    best.consider(config, gemm.plan(Path::kUnfused), time_of(problem, config, {device}));
  }
  const auto& winner = best.winner();
  if (is_requested && !winner) {
    fail(StatusCode::kUnsupported, "no kernel for this shape matches the request");
  }
  if (!winner || (!is_requested && best.time() > cublas.time)) {
    return cublas;
  }
  Plan plan = winner->plan;
  plan.workspace_bytes = lay_out(winner->config, nullptr).bytes;
  return {{plan, winner->config}, best.time()};
}

NormLinearChoice unfused(NormLinearChoice choice, const char* reason) {
  choice.plan.reason = reason;
  choice.plan.norm_comes_first = true;
  return choice;
}

NormLinearChoice choose_path(const NormLinearProblem& problem, const DeviceFacts& device,
                             const PlanRequest& request) {
  const char* unsupported_reason = problem.unsupported_reason != nullptr
                                       ? problem.unsupported_reason
                                       : problem.x_unsupported_reason;
  if (const char* reason = reason_not_to_fuse(request, device, problem, unsupported_reason)) {
    return unfused(
        problem.empty() ? NormLinearChoice{} : best_norm_then_gemm(problem, device, request).choice,
        reason);
  }

  BestCandidate<decltype(NormLinearChoice::config)> best(request);
  if (!problem.skips_norm && !problem.heads) {
    for (const GemmConfig& config : lazy_candidates(problem.m, problem, device)) {
      Plan plan = config.plan(Path::kLazy);
      plan.workspace_bytes = lay_out(problem, config, nullptr).bytes;
      plan.folds = problem.needs_fold;
      best.consider(config, plan, time_of(problem, config, {device}));
    }
  }
  const std::vector<DecodeShape> decode_shapes = decode_candidates(problem, device);
  for (const DecodeShape& shape : decode_shapes) {
    const int tiles = problem.gemm_columns(shape.columns).column_tiles();
    best.consider(shape,
                  {.path = Path::kDecode,
                   .tile_rows = DecodeShape::kMaxRows,
                   .tile_columns = shape.columns,
                   .cluster_size = shape.splits,
                   .ctas = tiles * shape.splits},
                  time_of(problem, shape, {device}));
  }

  // A norm and then our GEMM would only add a launch to the decode kernel's work.
  const bool decodes_norm = !decode_shapes.empty() && !problem.skips_norm;
  const NormThenGemm norm_then_gemm =
      decodes_norm ? with_cublas(problem, device) : best_norm_then_gemm(problem, device, request);
  const Decision decision = decide(request, best.time(), norm_then_gemm.time);
  const auto& winner = best.winner();
  if (!decision.fuses || !winner) {
    return unfused(norm_then_gemm.choice, decision.reason);
  }
  NormLinearChoice choice{winner->plan, winner->config};
  choice.plan.reason = decision.reason;
  return choice;
}

}  // namespace

std::size_t folded_weight_bytes(std::int64_t n, std::int64_t k) { return padded(n * k * 2); }
std::size_t folded_terms_bytes(std::int64_t n) { return padded(n * kFoldedTerms * 4); }

NormThenGemmWorkspace lay_out(const NormThenGemmConfig& config, void* workspace) {
  WorkspaceAllocator parts(workspace);
  return {.queues = parts.allocate_for(config.gemm ? config.gemm->schedule.queues() : WorkQueues{}),
          .normalized = parts.allocate(config.normalized_bytes),
          .rest = config.rest_bytes > 0 ? parts.allocate<RowScaling>(config.rest_bytes) : nullptr,
          .product = parts.allocate(config.product_bytes),
          .factor = parts.allocate(config.factor_bytes),
          .scratch = parts.allocate_workspace(config.scratch_bytes),
          .angles = parts.allocate(config.angle_bytes),
          .bytes = parts.used()};
}

LazyWorkspace lay_out(const NormLinearProblem& problem, const GemmConfig& config, void* workspace) {
  WorkspaceAllocator parts(workspace);
  LazyWorkspace layout{.queues = parts.allocate_for(config.schedule.queues())};
  for (std::size_t i = 0; problem.needs_fold && i < problem.widths.size(); ++i) {
    layout.weights.at(i) = parts.allocate(folded_weight_bytes(problem.widths[i], problem.k));
    layout.terms.at(i) = parts.allocate(folded_terms_bytes(problem.widths[i]));
  }
  layout.bytes = parts.used();
  return layout;
}

std::vector<GemmConfig> lazy_candidates(std::int64_t m, const NormLinearProblem& problem,
                                        const DeviceFacts& device,
                                        std::span<const TileShape> tiles) {
  std::vector<GemmConfig> candidates;
  for (const TileShape tile : tiles) {
    if (problem.is_gated && !can_gate(tile)) {
      continue;
    }
    const auto row_tiles = static_cast<int>(ceil_div<std::int64_t>(m, tile.rows));
    const int column_tiles = problem.gemm_columns(tile.columns).column_tiles();
    if (is_too_thin(tile, std::ranges::max(problem.widths))) {
      continue;
    }
    // Of the wave widths that cross the output in equally many iterations, only the narrowest is a
    // candidate.
    for (int widest = std::min(column_tiles, device.sm_count); widest > 0;) {
      const int width = ceil_div(column_tiles, ceil_div(column_tiles, widest));
      for (int stack = 1; stack <= std::min(row_tiles, 2); ++stack) {
        if (const auto config = fit_to_device(
                tile, problem.k, {row_tiles, column_tiles, 0, width, stack, ClusterAxis::kRows},
                device)) {
          candidates.push_back(*config);
        }
      }
      widest = width - 1;
    }
  }
  return candidates;
}

std::vector<DecodeShape> decode_candidates(const NormLinearProblem& problem,
                                           const DeviceFacts& device) {
  std::vector<DecodeShape> candidates;
  constexpr std::int64_t kMostKBlocks = DecodeShape::kMaxSplits * kMaxSharedBytes / kSwizzleBytes;
  const auto k_blocks = ceil_div<std::int64_t>(problem.k, kBlockK);
  if (problem.m > DecodeShape::kMaxRows || k_blocks > kMostKBlocks) {
    return candidates;
  }
  const int multiple = (problem.weights_transposed ? kBoxColumns : DecodeShape::kColumnMultiple) *
                       (problem.is_gated ? 2 : 1);
  const DecodeNorm norm = problem.skips_norm    ? DecodeNorm::kNone
                          : problem.only_scales ? DecodeNorm::kScalesProduct
                                                : DecodeNorm::kMeasuresFirst;
  for (int splits = 1; splits <= DecodeShape::kMaxSplits && splits <= k_blocks; ++splits) {
    for (int columns = multiple;
         columns <= DecodeShape::kMaxColumns && device.resident_clusters[splits] > 0;
         columns += multiple) {
      if (const auto shape = with_stages({static_cast<int>(problem.m), columns,
                                          static_cast<int>(k_blocks), splits, 0, norm})) {
        candidates.push_back(*shape);
      }
    }
  }
  return candidates;
}

NormLinearChoice choose(const NormLinearProblem& problem, const DeviceFacts& whole_device,
                        const PlanRequest& request) {
  const DeviceFacts device = as_requested(whole_device, request);
  if (!problem.skips_norm) {
    return choose_path(problem, device, request);
  }
  constexpr const char* kNoNorm = "there is no norm";
  if (request.path != Path::kUnfused && request.path != Path::kDecode) {
    cannot_fuse(request, kNoNorm);
  }
  NormLinearChoice choice = choose_path(problem, device, request);
  choice.plan.reason = kNoNorm;
  choice.plan.norm_comes_first = false;
  choice.plan.operation = Operation::kLinear;
  return choice;
}

}  // namespace freenorm::detail
