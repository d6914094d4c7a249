// The driver's functions are found at run time, so that the library loads where there is no driver.
#include "device/context.h"

#include <cudaTypedefs.h>

namespace freenorm::detail {
namespace {

template <class Function>
Function driver_function(const char* name) {
  void* function = nullptr;
  cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault);
  return reinterpret_cast<Function>(function);
}

}  // namespace

std::optional<ContextId> context_of(cudaStream_t stream) {
  static const auto get_context = driver_function<PFN_cuStreamGetCtx_v9020>("cuStreamGetCtx");
  static const auto get_id = driver_function<PFN_cuCtxGetId_v12000>("cuCtxGetId");
  CUcontext context = nullptr;
  ContextId id = 0;
  // Asking the default stream would spoil a graph that another stream is capturing. A null context
  // stands for the current one.
  const bool has_id = get_context != nullptr && get_id != nullptr &&
                      (stream == nullptr || get_context(stream, &context) == CUDA_SUCCESS) &&
                      get_id(context, &id) == CUDA_SUCCESS;
  return has_id ? std::optional(id) : std::nullopt;
}

}  // namespace freenorm::detail
