// Chooses how to run linear_norm or its backward. The planner is pure: the same inputs give the
// same choice, with no GPU involved.
#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include "gemm/dropout_bits.h"
#include "host/linear_norm/problem.h"
#include "host/planner/planning.h"
#include "host/runtime/row_batches.h"
#include "norm/mailbox.h"
#include "norm/row_gradient.h"

namespace freenorm::detail {

struct LinearNormFusedConfig : GemmConfig {
  Transport transport;
};

// A product that needs a temporary is made in row batches, to bound it.
struct LinearNormUnfusedConfig {
  std::int64_t row_batch_size;
  std::size_t product_bytes;
  std::size_t scratch_bytes;  // The scratch is for cuBLASLt.
  // These two are for the streaming backward pass, in any grid.
  std::size_t segment_sums_bytes;
  std::size_t queues_bytes;
};

struct LinearNormChoice {
  Plan plan;
  std::optional<LinearNormFusedConfig> fused;  // Absent on the unfused path.
};

// Every way to fuse that fits the device.
std::vector<LinearNormFusedConfig> fused_candidates(const LinearNormProblem& problem,
                                                    const DeviceFacts& device);

LinearNormUnfusedConfig unfused_config(const LinearNormProblem& problem);

// The layout of the workspace on each path.
struct LinearNormFusedWorkspace {
  void* queues;
  void* mailboxes;
  DropoutBits dropout_bits = {};
  std::size_t bytes = 0;
};

struct LinearNormUnfusedWorkspace {
  void* product;
  Workspace scratch;
  SegmentSums* segment_sums;
  void* queues;
  std::size_t bytes;
};

LinearNormFusedWorkspace lay_out(const LinearNormProblem& problem,
                                 const LinearNormFusedConfig& config, void* workspace);
LinearNormUnfusedWorkspace lay_out(const LinearNormUnfusedConfig& config, void* workspace);

// Where the product of a row batch goes.
template <class Arguments>
Matrix product_for(RowBatch batch, const Arguments& arguments, const LinearNormProblem& problem,
                   const LinearNormUnfusedWorkspace& parts) {
  return problem.product == UnfusedProduct::kInResult
             ? batch.of(product_holder(arguments))
             : with_aligned_rows(parts.product, problem.product_dtype(), batch.rows, problem.n);
}

// Throws if nothing satisfies the request.
LinearNormChoice choose(const LinearNormProblem& problem, const DeviceFacts& device,
                        const PlanRequest& request);

}  // namespace freenorm::detail
