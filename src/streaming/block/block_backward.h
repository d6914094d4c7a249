// Takes a gradient back through a norm, a sum and the sum's branch, with the gradients of all their
// parameters. Ampere and later.
#pragma once

#include <cuda_runtime_api.h>

#include "streaming/block/block_backward_params.h"

namespace freenorm::detail {

// Launches one kernel over the rows, and one for each kind of ParameterSums. If a CTA cannot hold a
// row, each norm first takes one more, which measures it.
cudaError_t launch_block_backward(const BlockBackwardParams& params, const StreamingGrid& shape,
                                  cudaStream_t stream);

}  // namespace freenorm::detail
