// The kernel that fills DropoutBits.
#pragma once

#include <cuda_runtime_api.h>

#include "device/dropout.h"
#include "gemm/dropout_bits.h"

namespace freenorm::detail {

cudaError_t launch_dropout_bits(const DropoutParams& dropout, const DropoutBits& bits,
                                cudaStream_t stream);

}  // namespace freenorm::detail
