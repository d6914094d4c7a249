// What a kernel's queues take of its workspace.
#pragma once

#include <optional>

#include "host/planner/planning.h"
#include "host/runtime/workspace.h"

namespace freenorm::detail {

inline std::size_t queue_bytes(const WorkQueues& queues) {
  return padded(static_cast<std::int64_t>(queues.bytes()));
}

inline std::size_t queue_bytes(const std::optional<GemmConfig>& gemm) {
  return gemm ? queue_bytes(gemm->schedule.queues()) : 0;
}

// With a peer group for each SM.
inline std::size_t most_queue_bytes(const DeviceFacts& device) {
  return queue_bytes(WorkQueues{.groups = device.sm_count, .has_claims = true});
}

}  // namespace freenorm::detail
