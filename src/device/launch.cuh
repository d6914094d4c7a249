// Launches a kernel that needs no cluster.
#pragma once

#include <cuda_runtime.h>

namespace freenorm::detail {

struct Grid {
  dim3 blocks;
  dim3 threads;
  int shared_bytes = 0;
};

template <class... Parameters>
cudaError_t launch_plain(void (*kernel)(Parameters...), const Grid& grid, cudaStream_t stream,
                         const Parameters&... arguments) {
  const cudaLaunchConfig_t config{.gridDim = grid.blocks,
                                  .blockDim = grid.threads,
                                  .dynamicSmemBytes = static_cast<std::size_t>(grid.shared_bytes),
                                  .stream = stream,
                                  .attrs = nullptr,
                                  .numAttrs = 0};
  return cudaLaunchKernelEx(&config, kernel, arguments...);
}

}  // namespace freenorm::detail
