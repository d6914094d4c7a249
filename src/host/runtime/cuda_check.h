// Turns the CUDA runtime's error codes into errors.
#pragma once

#include <cuda_runtime_api.h>

#include "host/runtime/errors.h"

namespace freenorm::detail {

inline void check(cudaError_t error, const char* action) {
  if (error != cudaSuccess) {
    cudaGetLastError();  // Reported here; the caller's next check must not find it again.
    fail(error == cudaErrorCooperativeLaunchTooLarge ? StatusCode::kLaunchRefused
                                                     : StatusCode::kCudaError,
         action, " failed: ", cudaGetErrorString(error));
  }
}

}  // namespace freenorm::detail
