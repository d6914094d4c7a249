// Chooses how to run linear_norm or its backward. Pure: the same inputs give the same choice, with
// no GPU involved.
#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include "host/gemm/problem.h"
#include "host/planner/planning.h"
#include "norm/mailbox.h"

namespace freenorm::detail {

struct FusedConfig : GemmConfig {
  Transport transport;
};

// The unfused path keeps the product in fp32, so that it loses nothing to a large mean or to fp16's
// range. It takes the rows in slabs, to bound that temporary.
struct UnfusedConfig {
  std::int64_t slab_rows;
  std::size_t product_bytes;  // The workspace holds these three, in order.
  std::size_t scratch_bytes;  // cuBLASLt's.
  std::size_t segment_sums_bytes;
};

struct Choice {
  Plan plan;
  std::optional<FusedConfig> fused;  // Without it, the path is the unfused one.
};

// Every way to fuse that fits the device.
std::vector<FusedConfig> fused_candidates(const Problem& problem, const DeviceFacts& device);

UnfusedConfig unfused_config(const Problem& problem);

// What a fused kernel's workspace starts with, for the rows behind an fp32 output.
std::size_t normalized_bytes(const Problem& problem);

// Throws if nothing satisfies the request.
Choice choose(const Problem& problem, const DeviceFacts& device, const PlanRequest& request);

}  // namespace freenorm::detail
