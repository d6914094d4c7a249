// Waits on other threads. With FREENORM_BOUNDED_WAITS, a wait that hangs prints its name and traps.
#pragma once

#include <cutlass/arch/barrier.h>

#include <cstdint>
#include <cstdio>
#include <cuda/ptx>

#include "device/portable.h"

namespace freenorm::detail {

using Barrier = cutlass::arch::ClusterTransactionBarrier;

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

FREENORM_DEVICE void wait(const char* name, const Barrier& barrier, std::uint32_t phase) {
  if constexpr (kBoundedWaits) {
    spin_until(name, [&] { return barrier.try_wait(phase); });
  } else {
    barrier.wait(phase);
  }
}

}  // namespace freenorm::detail
