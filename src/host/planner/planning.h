// What the planners of all operations share.
#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <optional>

#include "freenorm/plan.h"
#include "gemm/schedule.h"
#include "gemm/tile_shape.h"
#include "host/runtime/device_facts.h"

namespace freenorm::detail {

struct GemmConfig {
  TileShape tile;
  TileSchedule schedule;

  [[nodiscard]] Plan plan(Path path) const {
    return {.path = path,
            .tile_rows = tile.rows,
            .tile_columns = tile.columns,
            .cluster_size = schedule.cluster_size,
            .ctas = schedule.ctas(),
            .band_width = schedule.wave_width,
            .is_ping_pong = tile.is_ping_pong};
  }
};

inline constexpr int kMostSms = 1024;

// The device as the request wants it seen. Throws if the request is invalid.
DeviceFacts as_requested(const DeviceFacts& device, const PlanRequest& request);

// Gives the schedule its units, and the least wave height that needs no more waves than the
// greatest height would. Fails if not even one row of clusters fits on the device, or if a peer
// group is too large for it.
std::optional<GemmConfig> fit_to_device(TileShape tile, std::int64_t k, TileSchedule schedule,
                                        const DeviceFacts& device);

// Beside each other, the thinnest tiles would each read all of x for little work.
constexpr bool is_too_thin(TileShape tile, std::int64_t width) {
  return tile.consumer_warpgroups() > 2 && width > tile.columns;
}

// Whether a plan has the tile, the cluster and the wave width that were asked for.
bool has_requested_shape(const Plan& plan, const PlanRequest& request);

// Keeps the fastest of the fused candidates that the request allows.
template <class Config>
class BestCandidate {
 public:
  explicit BestCandidate(const PlanRequest& request) : request_(request) {}

  void consider(const Config& config, const Plan& plan, double time) {
    const bool any_path = request_.path == Path::kFastest || request_.path == Path::kFused;
    if (time < time_ && (any_path || request_.path == plan.path) &&
        has_requested_shape(plan, request_)) {
      winner_ = {config, plan};
      time_ = time;
    }
  }

  struct Entry {
    Config config;
    Plan plan;
  };

  [[nodiscard]] const std::optional<Entry>& winner() const { return winner_; }
  [[nodiscard]] double time() const { return time_; }

 private:
  PlanRequest request_;
  std::optional<Entry> winner_;
  double time_ = std::numeric_limits<double>::infinity();
};

// Returns `reason`, or throws if the request is for a fused kernel.
const char* cannot_fuse(const PlanRequest& request, const char* reason);

// Why a call goes unfused whatever the kernels would cost, or null. Throws if that denies the
// request.
template <class Problem>
const char* reason_not_to_fuse(const PlanRequest& request, const DeviceFacts& device,
                               const Problem& problem, const char* unsupported_reason) {
  if (request.path == Path::kUnfused) {
    return "it was requested";
  }
  if (problem.empty()) {
    return "there is nothing to compute";
  }
  if (const char* reason = device.why_no_kernels(problem.dtype)) {
    return cannot_fuse(request, reason);
  }
  return unsupported_reason == nullptr ? nullptr : cannot_fuse(request, unsupported_reason);
}

struct Decision {
  bool fuses;
  const char* reason;
};

// Decides whether to fuse, from the times of the best fused kernel and of the unfused path.
// `fused_time` is infinite if there is no fused kernel.
Decision decide(const PlanRequest& request, double fused_time, double unfused_time);

// The rows in a row batch. Unfused paths take their rows in batches, to bound their temporaries.
// `rows` must be positive.
std::int64_t row_batch_size(std::int64_t rows, std::int64_t bytes_per_row);

inline constexpr std::int64_t kMostCublasScratchBytes = 32 << 20;  // cuBLASLt asks for no more.

// The size of cuBLASLt's scratch, with room to split K `splits` ways.
std::size_t cublas_scratch_bytes(std::int64_t outputs, std::int64_t splits);

// The same for a layer's product, whose K is worth splitting only if its tiles are few.
std::size_t cublas_scratch_bytes(std::int64_t outputs);

}  // namespace freenorm::detail
