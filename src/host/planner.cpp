// Lists the candidates, costs them, and takes the cheapest.
#include "host/planner.h"

#include <algorithm>
#include <limits>

#include "host/cost_model.h"
#include "host/errors.h"

namespace freenorm::detail {
namespace {

constexpr std::int64_t kMebibyte = 1 << 20;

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

bool satisfies(const FusedConfig& config, const PlanRequest& request) {
  const auto allows = [](int wanted, int actual) { return wanted == 0 || wanted == actual; };
  const bool any_path = request.path == Path::kFastest || request.path == Path::kFused;
  return (any_path || request.path == path_of(config.transport)) &&
         allows(request.tile_rows, config.tile.rows) &&
         allows(request.tile_columns, config.tile.columns) &&
         allows(request.cluster_size, config.schedule.cluster_size);
}

DeviceFacts with_sm_count(DeviceFacts device, int sm_count) {
  require(0 <= sm_count && sm_count <= 1024, "request.sm_count is ", sm_count,
          "; expected 0 to 1024");
  if (sm_count > 0) {
    device.sm_count = device.resident_clusters[1] = sm_count;
    for (int size = 2; size <= kMaxClusterSize; ++size) {
      device.resident_clusters[size] = std::min(device.resident_clusters[size], sm_count / size);
    }
  }
  return device;
}

// Fusing must not lose, so it has to win by more than the estimates tend to err. They err most
// where rows straddle cache lines.
double margin_for_error(const Problem& problem) {
  return problem.k % kBoxEdge == 0 && problem.n % kBoxEdge == 0 ? 0.96 : 0.9;
}

Choice unfused(const Problem& problem, const char* reason) {
  const UnfusedConfig config = unfused_config(problem);
  return {{.workspace_bytes = config.product_bytes + config.scratch_bytes, .reason = reason}, {}};
}

Choice fused(const FusedConfig& config, const char* reason) {
  const int ctas = config.schedule.ctas();
  const int mailboxes = config.transport == Transport::kGlobal ? ctas : 0;
  return {{.path = path_of(config.transport),
           .tile_rows = config.tile.rows,
           .tile_columns = config.tile.columns,
           .cluster_size = config.schedule.cluster_size,
           .ctas = ctas,
           .workspace_bytes = static_cast<std::size_t>(mailboxes) * mailbox_bytes(config.tile.rows),
           .reason = reason},
          config};
}

}  // namespace

std::vector<FusedConfig> fused_candidates(const Problem& problem, const DeviceFacts& device) {
  std::vector<FusedConfig> candidates;
  for (const TileShape tile : kTileShapes) {
    const auto row_tiles = static_cast<int>(ceil_div<std::int64_t>(problem.m, tile.rows));
    const auto column_tiles = static_cast<int>(ceil_div<std::int64_t>(problem.n, tile.columns));
    if (tile.consumer_groups() > 2 && column_tiles > 1) {
      continue;  // Beside each other, such thin tiles would each read all of x for little work.
    }
    const auto consider = [&](Transport transport, int cluster_size, ClusterAxis axis) {
      TileSchedule schedule{row_tiles, column_tiles, 0, cluster_size, axis};
      const int stack = schedule.stack_height();
      const int resident_ctas = device.resident_clusters[cluster_size] * cluster_size;
      const int resident_stacks = resident_ctas / (column_tiles * stack);
      if (resident_stacks > 0) {
        // The lowest band that takes no more waves than the highest.
        const int stacks = ceil_div(row_tiles, stack);
        schedule.band_height = ceil_div(stacks, ceil_div(stacks, resident_stacks)) * stack;
        candidates.push_back({tile, transport, schedule});
      }
    };
    if (1 < column_tiles && column_tiles <= kMaxClusterSize) {
      consider(Transport::kCluster, column_tiles, ClusterAxis::kColumns);
    }
    if (column_tiles == 1 || device.launches_cooperatively) {
      const Transport transport = column_tiles == 1 ? Transport::kNone : Transport::kGlobal;
      consider(transport, 1, ClusterAxis::kRows);
      consider(transport, 2, ClusterAxis::kRows);
    }
  }
  return candidates;
}

UnfusedConfig unfused_config(const Problem& problem) {
  if (problem.empty()) {
    return {};
  }
  // Large enough that a slab is many waves of tiles on any GPU.
  constexpr std::int64_t kSlabBytes = 256 * kMebibyte;
  const std::int64_t row_bytes = round_up<std::int64_t>(problem.n, 8) * 4;
  const std::int64_t slabs = ceil_div(problem.m, std::max<std::int64_t>(kSlabBytes / row_bytes, 1));
  const std::int64_t rows = ceil_div(problem.m, slabs);
  const auto product = round_up<std::int64_t>(rows * row_bytes, Workspace::kAlignment);
  // Room to split K up to 16 ways; cuBLASLt asks for no more than 32 MiB.
  const std::int64_t scratch = std::clamp(16 * product, kMebibyte, 32 * kMebibyte);
  return {rows, static_cast<std::size_t>(product), static_cast<std::size_t>(scratch)};
}

Choice choose(const Problem& problem, const DeviceFacts& whole_device, const PlanRequest& request) {
  const DeviceFacts device = with_sm_count(whole_device, request.sm_count);
  if (request.path == Path::kUnfused) {
    return unfused(problem, "it was requested");
  }
  if (problem.empty()) {
    return unfused(problem, "there is nothing to compute");
  }
  const auto cannot_fuse = [&](const char* reason) {
    if (request.path != Path::kFastest) {
      fail(StatusCode::kUnsupported, "request.path asks for a fused kernel, but ", reason);
    }
    return unfused(problem, reason);
  };
  if (!device.is_hopper()) {
    return cannot_fuse("the fused kernels need a Hopper GPU");
  }
  if (problem.obstacle != nullptr) {
    return cannot_fuse(problem.obstacle);
  }

  const std::vector<FusedConfig> candidates = fused_candidates(problem, device);
  const FusedConfig* best = nullptr;
  double best_time = std::numeric_limits<double>::infinity();
  for (const FusedConfig& config : candidates) {
    const double time = fused_microseconds(problem, config);
    if (time < best_time && satisfies(config, request)) {
      best = &config;
      best_time = time;
    }
  }
  if (best == nullptr) {
    return cannot_fuse(candidates.empty() ? "a row needs more CTAs than the GPU can run together"
                                          : "no kernel for this shape matches the request");
  }
  if (request.path != Path::kFastest) {
    return fused(*best, "it was requested");
  }
  if (best_time > margin_for_error(problem) * unfused_microseconds(problem, device)) {
    return unfused(problem, "the fused kernel is not expected to be clearly faster at this shape");
  }
  return fused(*best, "it is expected to be the fastest at this shape");
}

}  // namespace freenorm::detail

namespace freenorm {

std::string Plan::kernel() const {
  if (!fused()) {
    return "cuBLASLt, then the streaming norm";
  }
  const char* rows = path == Path::kOneTile   ? "one tile spans a row"
                     : path == Path::kCluster ? "rows reduced through distributed shared memory"
                                              : "rows reduced through global memory";
  return "GEMM with a post-norm epilogue: " + std::to_string(tile_rows) + "x" +
         std::to_string(tile_columns) + " tiles, " + std::to_string(ctas) +
         " CTAs in clusters of " + std::to_string(cluster_size) + ", " + rows;
}

}  // namespace freenorm
