// Tells CUDA's contexts apart. A device usually has one, but cudaDeviceReset replaces it, and a
// green context is another, with only some of the SMs.
#pragma once

#include <cuda_runtime_api.h>

#include <optional>

namespace freenorm::detail {

using ContextId = unsigned long long;  // The driver never gives out the same one twice.

// The context in which the stream's kernels run. That of the default stream is the thread's current
// context, and a thread has none before its first use of the GPU.
std::optional<ContextId> context_of(cudaStream_t stream);

}  // namespace freenorm::detail
