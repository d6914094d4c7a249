// Finds PyTorch's current stream, and its SM carve-out.
#include "torch/call.h"

#include <dlfcn.h>

#include <optional>

#include "host/runtime/errors.h"

namespace freenorm::detail {

// The stable ABI does not have this setting. A PyTorch that no longer has these two functions,
// at::globalContext and Context::_SMCarveout_EXPERIMENTAL, still loads the library.
int sm_carveout() {
  static void* const library = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
  static const auto context =
      reinterpret_cast<const void* (*)()>(dlsym(library, "_ZN2at13globalContextEv"));
  static const auto getter = reinterpret_cast<std::optional<std::int32_t> (*)(const void*)>(
      dlsym(library, "_ZNK2at7Context24_SMCarveout_EXPERIMENTALEv"));
  return context != nullptr && getter != nullptr ? getter(context()).value_or(0) : 0;
}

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
