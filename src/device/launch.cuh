// Launches a kernel that needs no tensor map.
#pragma once

#include <cuda_runtime.h>

namespace freenorm::detail {

struct Grid {
  dim3 blocks;
  dim3 threads;
  int shared_bytes = 0;
  unsigned cluster_size = 1;  // Along x.
};

template <class... Parameters>
cudaError_t launch_plain(void (*kernel)(Parameters...), const Grid& grid, cudaStream_t stream,
                         const Parameters&... arguments) {
  cudaLaunchAttribute cluster{.id = cudaLaunchAttributeClusterDimension,
                              .pad = {},
                              .val = {.clusterDim = {grid.cluster_size, 1, 1}}};
  const cudaLaunchConfig_t config{.gridDim = grid.blocks,
                                  .blockDim = grid.threads,
                                  .dynamicSmemBytes = static_cast<std::size_t>(grid.shared_bytes),
                                  .stream = stream,
                                  .attrs = &cluster,
                                  .numAttrs = grid.cluster_size > 1 ? 1U : 0U};
  return cudaLaunchKernelEx(&config, kernel, arguments...);
}

}  // namespace freenorm::detail
