// Streams, norms and requests, from PyTorch's terms to the core's.
#include "torch/call.h"

#include <dlfcn.h>

#include "host/runtime/errors.h"

namespace freenorm::detail {

// Found at run time, so that a CPU-only PyTorch can build and load this library.
Stream current_stream(const Tensor& tensor) {
  using Getter = AOTITorchError (*)(std::int32_t, void**);
  static const auto getter = [] {
    void* library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
    return reinterpret_cast<Getter>(dlsym(library, "aoti_torch_get_current_cuda_stream"));
  }();
  void* stream = nullptr;
  if (getter == nullptr || getter(tensor.get_device_index(), &stream) != AOTI_TORCH_SUCCESS) {
    fail(StatusCode::kCudaError, "PyTorch did not give its current CUDA stream");
  }
  return static_cast<Stream>(stream);
}

Norm norm_of(Operands& operands, const OptionalTensor& weight, const OptionalTensor& bias,
             bool subtracts_mean, double eps, bool zero_centered) {
  return {.kind = subtracts_mean ? NormKind::kLayer : NormKind::kRms,
          .weight = operands.vector(weight),
          .bias = operands.vector(bias),
          .eps = static_cast<float>(eps),
          .zero_centered = zero_centered};
}

PlanRequest request_of(const Integers& fields) {
  if (fields.empty()) {
    return {};
  }
  const auto field = [&](std::size_t index) { return static_cast<int>(fields.at(index)); };
  return {static_cast<Path>(field(0)), field(1), field(2), field(3), field(4), field(5)};
}

}  // namespace freenorm::detail
