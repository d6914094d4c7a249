// Spins on other threads. With FREENORM_BOUNDED_WAITS, a wait that hangs prints its name and traps.
#pragma once

#include <cstdint>
#include <cstdio>
#include <cuda/ptx>

#include "device/portable.h"

namespace freenorm::detail {

#ifdef FREENORM_BOUNDED_WAITS
inline constexpr bool kBoundedWaits = true;
#else
inline constexpr bool kBoundedWaits = false;
#endif

template <class Condition>
FREENORM_DEVICE void spin_until(const char* name, Condition done) {
  if constexpr (kBoundedWaits) {
    constexpr std::uint64_t kPatienceNanoseconds = 5'000'000'000;
    const std::uint64_t start = cuda::ptx::get_sreg_globaltimer();
    while (!done()) {
      if (cuda::ptx::get_sreg_globaltimer() - start > kPatienceNanoseconds) {
        printf("freenorm: CTA %u, thread %u is stuck on %s\n", blockIdx.x, threadIdx.x, name);
        __trap();
      }
    }
  } else {
    while (!done()) {
    }
  }
}

}  // namespace freenorm::detail
