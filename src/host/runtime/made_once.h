// Values that are made once for each GPU or context, on first use, from any thread.
#pragma once

#include <cuda_runtime_api.h>

#include <map>
#include <mutex>

#include "host/runtime/cuda_check.h"

namespace freenorm::detail {

inline int current_device() {
  int device = 0;
  check(cudaGetDevice(&device), "finding the current GPU");
  return device;
}

template <class Key, class Value>
class MadeOnce {
 public:
  // If the key has no value yet, `make()` provides it.
  template <class Make>
  const Value& get(Key key, Make make) {
    const std::scoped_lock lock(mutex_);
    auto entry = values_.find(key);
    if (entry == values_.end()) {
      const OutsideCapture scope;
      entry = values_.emplace(key, make()).first;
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
  std::map<Key, Value> values_;
};

}  // namespace freenorm::detail
