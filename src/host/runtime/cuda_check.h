// Turns the CUDA runtime's error codes into errors.
#pragma once

#include <cuda_runtime_api.h>

#include "host/runtime/errors.h"

namespace freenorm::detail {

inline void check(cudaError_t error, const char* action) {
  if (error != cudaSuccess) {
    // Clears the error, so that the caller's next check does not find it again.
    cudaGetLastError();
    const bool lacks_code =
        error == cudaErrorNoKernelImageForDevice || error == cudaErrorInvalidDeviceFunction;
    const bool lacks_sms =
        error == cudaErrorInvalidClusterSize || error == cudaErrorLaunchOutOfResources;
    fail(lacks_sms ? StatusCode::kLaunchRefused : StatusCode::kCudaError, action,
         " failed: ", cudaGetErrorString(error),
         lacks_code ? "; the CMake option FREENORM_ARCHITECTURES may lack this GPU" : "");
  }
}

}  // namespace freenorm::detail
