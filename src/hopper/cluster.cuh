// A cluster's barrier, where all that it guards is in shared memory.
#pragma once

#include <cuda/ptx>

#include "device/portable.h"

namespace freenorm::detail {

// For every thread of the cluster. An ordinary arrival would wait for a fence across the whole GPU.
FREENORM_DEVICE void arrive_in_cluster() {
  using namespace cuda::ptx;
  fence_sync_restrict(sem_release, space_shared, scope_cluster);
  barrier_cluster_arrive(sem_relaxed);
}

FREENORM_DEVICE void wait_for_cluster() { cuda::ptx::barrier_cluster_wait(); }

FREENORM_DEVICE void meet_cluster() {
  arrive_in_cluster();
  wait_for_cluster();
}

// The same place in the shared memory of another of the cluster's CTAs.
template <class Value>
FREENORM_DEVICE const Value* in_rank(const Value* local, int rank) {
  return static_cast<const Value*>(__cluster_map_shared_rank(local, rank));
}

}  // namespace freenorm::detail
