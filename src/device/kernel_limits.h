// Raises the limits of a kernel's launches above CUDA's defaults.
#pragma once

#include <cuda_runtime_api.h>

namespace freenorm::detail {

struct KernelLimits {
  int shared_bytes;                    // The most dynamic shared memory that a launch may ask for.
  bool allows_large_clusters = false;  // A cluster may have more than 8 CTAs.
};

// Sets the kernel's attributes, unless the current context has them already. So on one device, all
// calls for a kernel must pass the same limits. Afterwards, the thread has a current context.
cudaError_t raise_limits(const void* function, KernelLimits limits);

}  // namespace freenorm::detail
