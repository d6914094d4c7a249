// Turns matrices and a schedule into the parameters of the GEMM kernel.
#include "host/gemm/launch.h"

#include <array>

#include "device/layout.h"

namespace freenorm::detail {
namespace {

OperandSplit split(int lines, const TileSchedule& schedule, ClusterAxis shared_along) {
  const bool is_shared = schedule.cluster_size > 1 && schedule.cluster_axis == shared_along;
  // The number of loaders is a power of two, so that each run is a whole number of the swizzle's
  // periods.
  int loaders = 1;
  while (is_shared && 2 * loaders <= schedule.cluster_size && lines / loaders > kSwizzleLines) {
    loaders *= 2;
  }
  return {lines / loaders, loaders, is_shared};
}

}  // namespace

void GemmLauncher::launch_gemm(const GemmLaunch& gemm, Stream stream) const {
  const TileShape tile = kernel_.tile;
  const TileSchedule& schedule = gemm.schedule;
  GemmParams params{};
  params.schedule = schedule;
  params.queues = schedule.queues().in(gemm.queues);
  constexpr int kWarmBytes = 64 * 1024;
  params.warm_k_blocks = gemm.follows_fold ? kWarmBytes / (tile.rows * kLineBytes) : 0;
  params.weight_transposed = !is_row_major(gemm.weights.front());
  params.pairs_linears = gemm.pairs_linears;
  // The columns that each weight has in a tile.
  const int columns = tile.columns / (gemm.pairs_linears ? 2 : 1);
  params.x_split = split(tile.rows, schedule, ClusterAxis::kColumns);
  params.weight_split =
      split(params.weight_transposed ? kBlockK : columns, schedule, ClusterAxis::kRows);
  for (std::size_t i = 0; i < gemm.x.size(); ++i) {
    params.x[i] = tensor_map(gemm.x[i], params.x_split.lines);
    params.k_blocks += static_cast<int>(ceil_div<std::int64_t>(gemm.x[i].columns, kBlockK));
  }
  std::array<std::int64_t, kMaxLinears> extents{};
  for (std::size_t i = 0; i < gemm.weights.size(); ++i) {
    params.weights[i] = tensor_map(as_stored(gemm.weights[i]), params.weight_split.lines);
    extents[i] = kernel_.sums_linears ? gemm.weights[i].columns : gemm.weights[i].rows;
  }
  params.linears = LinearTable({extents.data(), gemm.pairs_linears ? 1 : extents.size()},
                               kernel_.sums_linears ? kBlockK : columns);
  params.interleave = interleave_for(tile, gemm.epilogue_steps, params.k_blocks, gemm.extra);
  std::array<void*, 2> arguments{&params, gemm.epilogue_params};
  launch(schedule.ctas(), schedule.cluster_size, arguments.data(), stream);
}

}  // namespace freenorm::detail
