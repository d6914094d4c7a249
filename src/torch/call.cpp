// Finds PyTorch's current stream.
#include "torch/call.h"

#include <dlfcn.h>

#include "host/runtime/errors.h"

namespace freenorm::detail {

// The getter is found at run time, so that a CPU-only PyTorch can build and load this library.
Stream Call::stream() const {
  using Getter = AOTITorchError (*)(std::int32_t, void**);
  static const auto getter = [] {
    void* library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
    return reinterpret_cast<Getter>(dlsym(library, "aoti_torch_get_current_cuda_stream"));
  }();
  void* stream = nullptr;
  if (getter == nullptr || getter(device_index(), &stream) != AOTI_TORCH_SUCCESS) {
    fail(StatusCode::kCudaError, "PyTorch did not give its current CUDA stream");
  }
  return static_cast<Stream>(stream);
}

}  // namespace freenorm::detail
