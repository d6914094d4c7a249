// Programmatic dependent launch, for kernels that are also compiled for GPUs that lack it.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <array>

#include "device/launch_config.h"
#include "device/portable.h"

namespace freenorm::detail {

// Lets the next kernel set itself up during this kernel's last wave.
FREENORM_DEVICE void admit_next_kernel() {
#if __CUDA_ARCH__ >= 900
  cudaTriggerProgrammaticLaunchCompletion();
#endif
}

FREENORM_DEVICE void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
#endif
}

// The mode for a kernel that calls await_previous_kernel. Code for an older GPU would not wait.
static constexpr LaunchMode earliest_mode(bool is_on_hopper) {
  constexpr std::array kBuilt{__CUDA_ARCH_LIST__};
  return is_on_hopper && std::ranges::count(kBuilt, 900) > 0 ? LaunchMode::kProgrammatic
                                                             : LaunchMode::kInOrder;
}

}  // namespace freenorm::detail
