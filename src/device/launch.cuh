// Launches a kernel that needs no tensor map.
#pragma once

#include <cuda_runtime.h>

#include "device/launch_config.h"

namespace freenorm::detail {

template <class... Parameters>
cudaError_t launch_plain(void (*kernel)(Parameters...), const Grid& grid, cudaStream_t stream,
                         const Parameters&... arguments) {
  if (kernel == nullptr) {  // See find_instance.
    return cudaErrorInvalidDeviceFunction;
  }
  return cudaLaunchKernelEx(LaunchConfig(grid, stream).get(), kernel, arguments...);
}

}  // namespace freenorm::detail
