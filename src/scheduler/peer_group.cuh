// How the CTAs of a Hopper kernel form peer groups as they start. All threads call each function.
#pragma once

#include "device/async_copy.cuh"
#include "device/warp.h"
#include "hopper/cluster.cuh"
#include "hopper/elect.cuh"
#include "scheduler/scheduler.cuh"

namespace freenorm::detail {

// Brings the scheduler's memory into L2, before a kernel's first loads fill the way to DRAM. That
// is safe whatever the previous kernel writes there.
FREENORM_DEVICE void prefetch_queues(const WorkQueues& queues) {
  if (threadIdx.x == 0 && queues.uses_memory()) {
    prefetch_to_l2(queues.gate);
    prefetch_to_l2(&queues.state(blockIdx.x / queues.group_size));
  }
}

// Returns the CTA's seat, which stands for its index in the grid from then on. `ticket` is in
// shared memory, and no CTA of a cluster may exit before the others have returned from here.
template <class Length>
FREENORM_DEVICE int take_seat(const WorkQueues& queues, int& ticket, Length length) {
  prefetch_queues(queues);
  int seat = blockIdx.x;
  if (queues.forms_groups()) {
    cudaGridDependencySynchronize();  // The previous kernel may be using the workspace.
    const int rank = cute::block_rank_in_cluster();
    if (uniform_warp_index() == 0 && rank == 0) {
      const int taken = Scheduler::take_ticket(queues, length);
      elect_one([&] { ticket = taken; });
    }
    cute::cluster_sync();  // Guards reading the ticket, and the scheduler's memory.
    seat = *in_rank(&ticket, 0) * queues.cluster_size + rank;
  }
  return as_uniform(seat);
}

// Syncs the CTA and, if the queues form groups, its whole peer group. A CTA calls it once.
FREENORM_DEVICE void sync_seated_peers(const WorkQueues& queues, int seat, int warp) {
  __syncthreads();
  if (queues.forms_groups()) {
    if (warp == 0) {
      Scheduler(queues, seat).gather(queues);
    }
    __syncthreads();
  }
}

}  // namespace freenorm::detail
