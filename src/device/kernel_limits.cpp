// A kernel's attributes belong to a context, so the record of what has been set is kept by context.
#include "device/kernel_limits.h"

#include <mutex>
#include <optional>
#include <set>
#include <utility>

#include "device/context.h"

namespace freenorm::detail {
namespace {

cudaError_t set_attributes(const void* function, KernelLimits limits) {
  const cudaError_t error = cudaFuncSetAttribute(
      function, cudaFuncAttributeMaxDynamicSharedMemorySize, limits.shared_bytes);
  return error == cudaSuccess && limits.allows_large_clusters
             ? cudaFuncSetAttribute(function, cudaFuncAttributeNonPortableClusterSizeAllowed, 1)
             : error;
}

class RaisedKernels {
 public:
  bool contains(ContextId context, const void* function) {
    const std::scoped_lock lock(mutex_);
    return kernels_.contains({context, function});
  }

  void insert(ContextId context, const void* function) {
    const std::scoped_lock lock(mutex_);
    kernels_.insert({context, function});
  }

 private:
  std::mutex mutex_;
  std::set<std::pair<ContextId, const void*>> kernels_;
};

}  // namespace

cudaError_t raise_limits(const void* function, KernelLimits limits) {
  static RaisedKernels raised;
  const std::optional<ContextId> context = context_of(nullptr);
  if (context && raised.contains(*context, function)) {
    return cudaSuccess;
  }
  // No lock is held here, since loading a kernel may wait for the GPU.
  const cudaError_t error = set_attributes(function, limits);
  if (context && error == cudaSuccess) {
    raised.insert(*context, function);
  }
  return error;
}

}  // namespace freenorm::detail
