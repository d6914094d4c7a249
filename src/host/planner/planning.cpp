// What all planners do: apply a request, size a wave, decide whether to fuse, and size row batches.
#include "host/planner/planning.h"

#include <algorithm>
#include <cmath>

#include "freenorm/views.h"
#include "host/runtime/errors.h"
#include "host/runtime/workspace.h"

namespace freenorm::detail {
namespace {

constexpr std::int64_t kMebibyte = 1 << 20;

// A unit must last long enough to hide the next claim, which takes a few microseconds when memory
// is busy. The first takes twice as long, since its code and its counters are cold, and in a short
// call that would show. The sizes are the bytes that pass through an SM.
int tiles_in_a_unit(TileShape tile, std::int64_t k, int tiles) {
  constexpr std::int64_t kUnitBytes = std::int64_t{320} * 1024;
  constexpr std::int64_t kShortCallBytes = 6 * kMebibyte;
  const std::int64_t tile_bytes = ceil_div<std::int64_t>(k, kBlockK) * tile.stage_bytes() +
                                  std::int64_t{2} * tile.rows * tile.columns;
  const std::int64_t unit_bytes =
      tiles < kShortCallBytes / tile_bytes ? 2 * kUnitBytes : kUnitBytes;
  return static_cast<int>(std::min<std::int64_t>(ceil_div(unit_bytes, tile_bytes), kMostUnitTiles));
}

}  // namespace

DeviceFacts as_requested(const DeviceFacts& device, const PlanRequest& request) {
  const int sm_count = request.sm_count;
  require(0 <= sm_count && sm_count <= kMostSms, "request.sm_count is ", sm_count,
          "; expected 0 to ", kMostSms);
  return sm_count > 0 ? device.with_sm_count(sm_count) : device;
}

std::optional<GemmConfig> fit_to_device(TileShape tile, std::int64_t k, TileSchedule schedule,
                                        const DeviceFacts& device) {
  const int stack = schedule.stack_height();
  const int resident_ctas = device.resident_clusters[schedule.cluster_size] * schedule.cluster_size;
  const int resident_stacks = resident_ctas / (schedule.wave_width * stack);
  const int group_size = schedule.group_size();
  if (resident_stacks == 0 || group_size > std::max(schedule.cluster_size, device.most_peers)) {
    return std::nullopt;
  }
  const int stacks = ceil_div(schedule.row_tiles, stack);
  schedule.wave_height = ceil_div(stacks, ceil_div(stacks, resident_stacks)) * stack;
  schedule.unit_tiles = tiles_in_a_unit(tile, k, schedule.assignment(0).tiles);
  return GemmConfig{tile, schedule};
}

bool has_requested_shape(const Plan& plan, const PlanRequest& request) {
  const auto allows = [](int wanted, int actual) { return wanted == 0 || wanted == actual; };
  // A few SMs that another kernel holds in each GPC would keep a very wide cluster from starting.
  const bool is_asked_for = request.path == Path::kCluster || request.cluster_size > 0;
  return (plan.cluster_size <= kPortableClusterSize || is_asked_for) &&
         allows(request.tile_rows, plan.tile_rows) &&
         allows(request.tile_columns, plan.tile_columns) &&
         allows(request.cluster_size, plan.cluster_size) &&
         allows(request.band_width, plan.band_width);
}

const char* cannot_fuse(const PlanRequest& request, const char* reason) {
  if (request.path != Path::kFastest) {
    fail(StatusCode::kUnsupported, "request.path asks for a fused kernel, but ", reason);
  }
  return reason;
}

Decision decide(const PlanRequest& request, double fused_time, double unfused_time) {
  if (std::isinf(fused_time)) {
    return {false, cannot_fuse(request, "no kernel for this shape matches the request")};
  }
  if (request.path != Path::kFastest) {
    return {true, "it was requested"};
  }
  if (fused_time > unfused_time) {
    return {false, "the fused kernel is not expected to be faster at this shape"};
  }
  return {true, "it is expected to be the fastest at this shape"};
}

std::int64_t row_batch_size(std::int64_t rows, std::int64_t bytes_per_row) {
  // The limit is large enough that a row batch is many waves of tiles on any GPU.
  constexpr std::int64_t kRowBatchBytes = 256 * kMebibyte;
  if (bytes_per_row == 0) {
    return rows;
  }
  return ceil_div(rows, ceil_div(rows, std::max<std::int64_t>(kRowBatchBytes / bytes_per_row, 1)));
}

std::size_t cublas_scratch_bytes(std::int64_t outputs, std::int64_t splits) {
  const std::int64_t bytes = std::min(outputs, kMostCublasScratchBytes) * splits * 4;
  return padded(std::clamp(bytes, kMebibyte, kMostCublasScratchBytes));
}

std::size_t cublas_scratch_bytes(std::int64_t outputs) {
  constexpr std::int64_t kOutputsOfSeveralWaves = 1 << 23;
  constexpr std::int64_t kMostSplits = 16;
  return outputs < kOutputsOfSeveralWaves ? cublas_scratch_bytes(outputs, kMostSplits) : kMebibyte;
}

}  // namespace freenorm::detail
