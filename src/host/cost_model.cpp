// A first model: waves of tiles at the rate of shared memory or of the tensor cores.
#include "host/cost_model.h"

#include <algorithm>

namespace freenorm::detail {

double fused_microseconds(const Problem& problem, const FusedConfig& config, const DeviceFacts&) {
  const double waves = ceil_div(config.schedule.row_tiles, config.schedule.band_height);
  const double blocks = static_cast<double>(ceil_div<std::int64_t>(problem.k, kBlockDepth));
  const double area = config.tile.rows * config.tile.columns / 32.0;
  const double shared = config.schedule.cluster_size > 1 && blocks > 4 ? 0.97 : 1.0;
  const double cycles = (area + 100) * shared * blocks + area + 200;
  return 3 + (config.transport == Transport::kGlobal ? 2 : 0) + waves * cycles / 1600;
}

double unfused_microseconds(const Problem& problem, const DeviceFacts&) {
  const auto m = static_cast<double>(problem.m);
  const auto k = static_cast<double>(problem.k);
  const auto n = static_cast<double>(problem.n);
  return 8 + std::max(2 * m * k * n / 700e6, 2 * (m + n) * k / 4e6) + m * n * 8 / 4e6;
}

}  // namespace freenorm::detail
