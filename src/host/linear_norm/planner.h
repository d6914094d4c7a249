// Chooses how to run linear_norm or its backward. The planner is pure: the same inputs give the
// same choice, with no GPU involved.
#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include "host/gemm/problem.h"
#include "host/planner/planning.h"
#include "norm/mailbox.h"

namespace freenorm::detail {

struct LinearNormFusedConfig : GemmConfig {
  Transport transport;
};

// The unfused path keeps the product in fp32, so that it loses nothing to a large mean or to fp16's
// range. It takes the rows in row batches, to bound that temporary.
struct LinearNormUnfusedConfig {
  std::int64_t row_batch_size;
  // The workspace holds the product, the scratch and the segments' sums, in that order.
  std::size_t product_bytes;
  std::size_t scratch_bytes;  // The scratch is for cuBLASLt.
  std::size_t segment_sums_bytes;
};

struct LinearNormChoice {
  Plan plan;
  std::optional<LinearNormFusedConfig> fused;  // Absent on the unfused path.
};

// Every way to fuse that fits the device.
std::vector<LinearNormFusedConfig> fused_candidates(const LinearNormProblem& problem,
                                                    const DeviceFacts& device);

LinearNormUnfusedConfig unfused_config(const LinearNormProblem& problem);

// The bytes at the start of a fused kernel's workspace that hold the normalized rows, from which an
// fp32 output is made.
std::size_t normalized_bytes(const LinearNormProblem& problem);

// Throws if nothing satisfies the request.
LinearNormChoice choose(const LinearNormProblem& problem, const DeviceFacts& device,
                        const PlanRequest& request);

}  // namespace freenorm::detail
