// The scheduler on a GPU, from Ampere on.
#pragma once

#include <cuda/atomic>

#include "device/spin.cuh"
#include "scheduler/protocol.h"

namespace freenorm::detail {

// A whole warp calls each member but `load`. One lane acts for all, and all get the result.
class DeviceWarp {
 public:
  template <class Word>
  static FREENORM_DEVICE Word load(Word& word) {
    return atomic(word).load(cuda::memory_order_relaxed);
  }

  template <class Word>
  static FREENORM_DEVICE void store(Word& word, Word value) {
    if (lane() == 0) {
      atomic(word).store(value, cuda::memory_order_relaxed);
    }
    __syncwarp();
  }

  // `exchange` and `add` return the old value. `increment` does not wait for it.
  template <class Word>
  static FREENORM_DEVICE Word exchange(Word& word, Word value) {
    return from_first_lane(
        [&] { return atomic(word).exchange(value, cuda::memory_order_relaxed); });
  }

  template <class Word>
  static FREENORM_DEVICE Word add(Word& word, Word value) {
    return from_first_lane(
        [&] { return atomic(word).fetch_add(value, cuda::memory_order_relaxed); });
  }

  static FREENORM_DEVICE void increment(std::uint32_t& word) {
    if (lane() == 0) {
      atomicAdd(&word, 1);
    }
    __syncwarp();
  }

  // Orders all that the warp has written, or has seen written, before its next store or addition.
  static FREENORM_DEVICE void fence() {
    __syncwarp();
    cuda::atomic_thread_fence(cuda::memory_order_release, cuda::thread_scope_device);
  }

  // Waits until the word holds a value that is `wanted`, and returns that.
  template <class Word, class Wanted>
  static FREENORM_DEVICE Word poll(const char* name, Word& word, Wanted wanted) {
    Word seen;
    spin_until(name, [&] { return wanted(seen = from_first_lane([&] { return load(word); })); });
    return seen;
  }

  // Waits until the word holds `wanted`. What was written before the writers' fences is then
  // visible.
  template <class Word>
  static FREENORM_DEVICE void acquire(const char* name, Word& word, Word wanted) {
    spin_until(name, [&] {
      return __all_sync(kWholeWarp, atomic(word).load(cuda::memory_order_acquire) == wanted);
    });
  }

  // Calls `function(index)` in one lane for each index below `count`. All lanes go round equally
  // often. Otherwise ptxas would take every loop around this one for divergent.
  template <class Function>
  static FREENORM_DEVICE void for_each(int count, Function function) {
#pragma unroll 1
    for (int first = 0; first < count; first += kWarpSize) {
      if (first + lane() < count) {
        function(first + lane());
      }
      __syncwarp();
    }
  }

  // Returns an index below `count` whose value is positive and over half of the largest, or -1.
  // Consecutive `turn`s choose different ones.
  template <class ValueAt>
  static FREENORM_DEVICE int find_large(int count, int turn, ValueAt value_at) {
    int own_value = 0;
    int own_index = -1;
    for_each(count, [&](int index) {
      if (const int value = value_at(index); value > own_value) {
        own_value = value;
        own_index = index;
      }
    });
    const int largest = __reduce_max_sync(kWholeWarp, own_value);
    if (largest == 0) {
      return -1;
    }
    const bool is_large = own_value > largest / 2;
    const unsigned large = __ballot_sync(kWholeWarp, is_large);
    const bool is_chosen = is_large && __popc(large >> lane()) - 1 == turn % __popc(large);
    return __reduce_max_sync(kWholeWarp, is_chosen ? own_index : -1);
  }

 private:
  static FREENORM_DEVICE int lane() { return cuda::ptx::get_sreg_laneid(); }

  template <class Word>
  static FREENORM_DEVICE auto atomic(Word& word) {
    __builtin_assume(__isGlobal(&word));  // Spares each access a test of its address.
    return cuda::atomic_ref<Word, cuda::thread_scope_device>(word);
  }

  template <class Function>
  static FREENORM_DEVICE auto from_first_lane(Function function) {
    decltype(function()) result = 0;
    if (lane() == 0) {
      result = function();
    }
    return __shfl_sync(kWholeWarp, result, 0);
  }
};

using Scheduler = SchedulerProtocol<DeviceWarp>;

}  // namespace freenorm::detail
