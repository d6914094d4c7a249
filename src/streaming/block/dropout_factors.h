// Writes out dropout's mask, as the factor of each element. Ampere and later.
#pragma once

#include <cuda_runtime_api.h>

#include "device/dropout.h"

namespace freenorm::detail {

// `factors` is not empty.
cudaError_t launch_dropout_factors(const DropoutParams& dropout, const Matrix& factors,
                                   cudaStream_t stream);

}  // namespace freenorm::detail
