// Waits at a barrier in shared memory.
#pragma once

#include <cutlass/arch/barrier.h>

#include "device/spin.cuh"

namespace freenorm::detail {

using Barrier = cutlass::arch::ClusterTransactionBarrier;

FREENORM_DEVICE void wait(const char* name, const Barrier& barrier, std::uint32_t phase) {
  if constexpr (kBoundedWaits) {
    spin_until(name, [&] { return barrier.try_wait(phase); });
  } else {
    barrier.wait(phase);
  }
}

}  // namespace freenorm::detail
