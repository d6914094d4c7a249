// Reading the shared memory of a cluster's other CTAs.
#pragma once

#include <cuda/ptx>

#include "device/portable.h"

namespace freenorm::detail {

// Orders this thread's writes to its own CTA's shared memory before an arrival in another CTA. An
// ordinary release would wait for a fence across the whole GPU.
FREENORM_DEVICE void release_to_cluster() {
  using namespace cuda::ptx;
  fence_sync_restrict(sem_release, space_shared, scope_cluster);
}

FREENORM_DEVICE void acquire_from_cluster() {
  using namespace cuda::ptx;
  fence_sync_restrict(sem_acquire, space_cluster, scope_cluster);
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

}  // namespace freenorm::detail
