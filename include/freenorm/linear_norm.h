// A linear layer with the norm that follows it.
#pragma once

#include <optional>

#include "freenorm/norm.h"
#include "freenorm/plan.h"
#include "freenorm/status.h"
#include "freenorm/views.h"

namespace freenorm {

// sum = branch(x @ weight.T + bias) + residual;  output = norm(sum) + post_residual
//
// x, weight and output share a dtype, bf16 or fp16, but the output may be fp32. The other tensors
// may have any dtype. The weight has a stride of 1 in either dimension, and every other matrix a
// column stride of 1. Outputs overlap nothing.
struct LinearNormArguments {
  ConstMatrix x = {};                    // [M, K]
  ConstMatrix weight = {};               // [N, K]
  std::optional<ConstVector> bias = {};  // [N]
  Norm norm = {};
  std::optional<ConstMatrix> residual = {};       // [M, N]
  std::optional<ConstMatrix> post_residual = {};  // [M, N]
  Matrix output = {};                             // [M, N]
  std::optional<Matrix> sum = {};                 // [M, N]
  PlanRequest request = {};
  // `normalized`, `sum_copy`, `mean` and `rstd` save what the calls in backward.h need. In 16 bits,
  // save the normalized rows, which neither a large mean nor fp16's range can spoil. In fp32, save
  // the sum and its mean, because no fused kernel has the normalized rows to that precision.
  std::optional<Matrix> normalized = {};  // [M, N]
  std::optional<Matrix> sum_copy = {};    // [M, N]
  std::optional<Vector> mean = {};        // [M], in fp32. Zero for an RMSNorm.
  std::optional<Vector> rstd = {};        // [M], in fp32.
  Branch branch = {};
  BranchSaves branch_saves = {};
  SampleAffine sample_affine = {};
  // [M, N]: the output again, in another dtype. So a post-norm block gets its fp32 stream and the
  // next GEMM's rows from one pass. A fused kernel rounds the latter twice, as it does any 16-bit
  // output, so they are not always the fp32 values rounded.
  std::optional<Matrix> output_copy = {};
  // The output is the sum. There is then no affine, and none of `post_residual`, `sum`,
  // `normalized`, `sum_copy`, `mean`, `rstd` and `output_copy`.
  bool skips_norm = false;
};

// Finds how linear_norm would run on the stream's SMs, and the workspace that it needs. Reads
// no tensor: of each pointer, only the alignment counts, and null passes as aligned.
Status plan_linear_norm(const LinearNormArguments& arguments, Plan& plan, Stream stream = nullptr);

// Enqueues the operation on `stream`, which belongs to the current device. It neither allocates
// device memory nor waits, and can be captured in a graph.
Status linear_norm(const LinearNormArguments& arguments, Workspace workspace, Stream stream);

}  // namespace freenorm
