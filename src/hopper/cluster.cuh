// Reading the shared memory of a cluster's other CTAs. CUDA 12.8 has these fences and relaxed
// barrier operations in its PTX, but not in <cuda/ptx>.
#pragma once

#include <cstdint>
#include <cuda/ptx>

#include "device/portable.h"

namespace freenorm::detail {

// Orders this thread's writes to its own CTA's shared memory before an arrival in another CTA. An
// ordinary release would wait for a fence across the whole GPU.
FREENORM_DEVICE void release_to_cluster() {
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
}

FREENORM_DEVICE void acquire_from_cluster() {
  asm volatile("fence.acquire.sync_restrict::shared::cluster.cluster;" ::: "memory");
}

// Every thread of the cluster arrives and waits.
FREENORM_DEVICE void sync_cluster() {
  release_to_cluster();
  cuda::ptx::barrier_cluster_arrive(cuda::ptx::sem_relaxed);
  cuda::ptx::barrier_cluster_wait();
}

// Returns the address that corresponds to `local` in the shared memory of the cluster's CTA `rank`.
template <class Value>
FREENORM_DEVICE Value* in_rank(Value* local, int rank) {
  return static_cast<Value*>(__cluster_map_shared_rank(local, rank));
}

// Arrives at a barrier of any CTA in the cluster. Only `release_to_cluster` orders writes before
// it.
FREENORM_DEVICE void arrive_relaxed(std::uint64_t* barrier) {
  const auto address = static_cast<unsigned>(__cvta_generic_to_shared(barrier));
  asm volatile("mbarrier.arrive.relaxed.cluster.shared::cluster.b64 _, [%0];" ::"r"(address)
               : "memory");
}

// Tests a barrier of this CTA. Only `acquire_from_cluster` orders reads after it.
FREENORM_DEVICE bool has_completed_relaxed(std::uint64_t* barrier, unsigned parity) {
  const auto address = static_cast<unsigned>(__cvta_generic_to_shared(barrier));
  unsigned is_complete = 0;
  asm volatile(
      "{ .reg .pred complete;\n"
      "  mbarrier.try_wait.parity.relaxed.cluster.shared::cta.b64 complete, [%1], %2;\n"
      "  selp.b32 %0, 1, 0, complete; }"
      : "=r"(is_complete)
      : "r"(address), "r"(parity)
      : "memory");
  return is_complete != 0;
}

}  // namespace freenorm::detail
