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

}  // namespace

DeviceFacts as_requested(DeviceFacts device, const PlanRequest& request) {
  const int sm_count = request.sm_count;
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

std::optional<TileSchedule> with_wave_height(TileSchedule schedule, const DeviceFacts& device) {
  const int stack = schedule.stack_height();
  const int resident_ctas = device.resident_clusters[schedule.cluster_size] * schedule.cluster_size;
  const int resident_stacks = resident_ctas / (schedule.wave_width * stack);
  if (resident_stacks == 0) {
    return std::nullopt;
  }
  const int stacks = ceil_div(schedule.row_tiles, stack);
  schedule.wave_height = ceil_div(stacks, ceil_div(stacks, resident_stacks)) * stack;
  return schedule;
}

bool has_requested_shape(const Plan& plan, const PlanRequest& request) {
  const auto allows = [](int wanted, int actual) { return wanted == 0 || wanted == actual; };
  return allows(request.tile_rows, plan.tile_rows) &&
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

Decision decide(const PlanRequest& request, double fused_microseconds, double to_beat) {
  if (std::isinf(fused_microseconds)) {
    return {false, cannot_fuse(request, "no kernel for this shape matches the request")};
  }
  if (request.path != Path::kFastest) {
    return {true, "it was requested"};
  }
  if (fused_microseconds > to_beat) {
    return {false, "the fused kernel is not expected to be clearly faster at this shape"};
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

}  // namespace freenorm::detail
