// FlashNormAttention's norms and residuals in fp32, as passes before and after a plain GDPA.
#pragma once

#include <cuda_runtime_api.h>

#include "attention/attention_params.h"
#include "device/sequences.h"
#include "streaming/column_sums.h"

namespace freenorm::detail {

// Each pass starts again from q, which costs less than storing anything in fp32. Each pass reads
// what the previous pass does, and one more operand.
enum class WidePass : std::uint8_t {
  kQueries,       // The result is n, the pre-norm's output.
  kOutput,        // Reads `attended`.
  kGradAttended,  // Reads `grad_output`. Leaves n as well, and the sums for the post-norm's gain.
  kGradQ,         // Reads `grad_queries`. Leaves the sums for the pre-norm's gain and bias.
};

// Each matrix has a token in each row, is aligned, and may have any dtype.
struct WidePassParams {
  ConstMatrix q;
  ConstMatrix attended = {};
  ConstMatrix grad_output = {};
  ConstMatrix grad_queries = {};
  Sequences sequences;  // The result is zero outside the sequences.
  NormParams pre_norm;
  NormParams post_norm;
  NormOptions options;
  int shared_bytes;        // How much of the GPU's shared memory a CTA may use.
  void* queues = nullptr;  // The memory of StreamingGrid::queues().
  Matrix result = {};
  Matrix queries = {};
  ColumnSums gain_sums = {};
  ColumnSums bias_sums = {};
};

// `shape` must have one segment, and move chunks. Launches one more kernel for any column sums.
// `most_shared_bytes` is the GPU's limit for a CTA.
cudaError_t launch_wide_pass(WidePass pass, const WidePassParams& params,
                             const StreamingGrid& shape, int most_shared_bytes,
                             cudaStream_t stream);

}  // namespace freenorm::detail
