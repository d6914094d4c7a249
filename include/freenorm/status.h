// The result of a library call.
#pragma once

#include <cstdint>
#include <string>

namespace freenorm {

enum class StatusCode : std::uint8_t {
  kOk,
  kInvalidArgument,  // The message names the argument. Nothing was enqueued.
  kUnsupported,    // This device, or the requested path, cannot run the call. Nothing was enqueued.
  kLaunchRefused,  // CUDA finds no SMs that could run a kernel's CTAs.
  kCudaError,      // CUDA or cuBLASLt failed.
};

struct [[nodiscard]] Status {
  StatusCode code = StatusCode::kOk;
  std::string message = {};

  [[nodiscard]] bool ok() const { return code == StatusCode::kOk; }
};

}  // namespace freenorm
