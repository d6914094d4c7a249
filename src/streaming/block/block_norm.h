// The streaming norm with a block's options: a branch, an affine for each sample, a copy of the
// output, or no norm after the sum.
#pragma once

#include "streaming/streaming_norm.h"

namespace freenorm::detail {

// launch_streaming_norm hands over the calls that have any of these options.
cudaError_t launch_block_norm(const StreamingNormParams& params, cudaStream_t stream);

}  // namespace freenorm::detail
