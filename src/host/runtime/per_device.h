// A value that is made once for each GPU, on first use, from any thread.
#pragma once

#include <cuda_runtime_api.h>

#include <map>
#include <mutex>

#include "host/runtime/cuda_check.h"

namespace freenorm::detail {

template <class Value>
class PerDevice {
 public:
  // The current device's value. If it has none, `make(device)` provides it.
  template <class Make>
  const Value& get(Make make) {
    int device = 0;
    check(cudaGetDevice(&device), "finding the current GPU");
    const std::lock_guard lock(mutex_);
    auto entry = values_.find(device);
    if (entry == values_.end()) {
      const OutsideCapture scope;
      entry = values_.emplace(device, make(device)).first;
    }
    return entry->second;
  }

 private:
  // The first use may come during a graph capture, which by default forbids set-up calls.
  class OutsideCapture {
   public:
    OutsideCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
    ~OutsideCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
    OutsideCapture(const OutsideCapture&) = delete;
    OutsideCapture& operator=(const OutsideCapture&) = delete;

   private:
    cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
  };

  std::mutex mutex_;
  std::map<int, Value> values_;
};

}  // namespace freenorm::detail
