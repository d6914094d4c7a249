// Hands the CTAs of a persistent row loop their parts of the rows. See StreamingGrid.
#pragma once

#include "device/warp.h"
#include "scheduler/scheduler.cuh"
#include "streaming/streaming_grid.h"

namespace freenorm::detail {

// An argument of each such kernel.
struct RowQueues {
  WorkQueues queues;
  int parts_per_cta;
  int row_increment;
  int part_columns;

  RowQueues(const StreamingGrid& shape, void* memory)
      : queues(shape.queues().in(memory)),
        parts_per_cta(shape.parts_per_cta),
        row_increment(shape.parts() * shape.row_groups),
        part_columns(shape.part_columns()) {}
};

// All the CTA's threads call each member.
class PartScheduler {
  // It is in shared memory, as the row loops have no register free.
  struct alignas(16) State {
    Scheduler scheduler;
    int next;  // Negative if there is none.
  };

 public:
  static constexpr int kSharedBytes = sizeof(State);

  // Calls `function(part)` for each part. That must call `claim_next` once, as for_each_row does.
  template <class Function>
  static FREENORM_DEVICE void for_each_part(const RowQueues& rows, Function function) {
    if (thread() == 0) {
      state().scheduler = {rows.queues, static_cast<int>(blockIdx.y * gridDim.x + blockIdx.x)};
      state().scheduler.take_own_unit(rows.parts_per_cta);
    }
#pragma unroll 1
    for (int part = blockIdx.y; part >= 0;) {
      function(part);
      if (!rows.queues.has_claims) {
        return;
      }
      __syncthreads();  // Guards reading the next part, and reusing any scratch.
      part = as_uniform(state().next);
      __syncthreads();  // Guards overwriting it.
    }
    if (thread() < kWarpSize) {
      Scheduler::leave(rows.queues);
    }
  }

  // The first warp claims. That costs least while the part's first rows are on their way.
  static FREENORM_DEVICE void claim_next(const RowQueues& rows) {
    if (rows.queues.has_claims && as_uniform(thread()) == 0) {
      __syncwarp();  // Guards reading what the first lane wrote.
      Scheduler scheduler = state().scheduler;
      const WorkUnit unit = scheduler.next(rows.queues, [&](int) { return rows.parts_per_cta; });
      const int part = unit.position * gridDim.y + unit.queue / rows.queues.kinds;
      __syncwarp();  // Guards overwriting what other lanes were reading.
      if (thread() == 0) {
        state() = {scheduler, unit.exists() ? part : -1};
      }
      __syncwarp();
    }
  }

 private:
  static FREENORM_DEVICE int thread() { return threadIdx.y * blockDim.x + threadIdx.x; }

  static FREENORM_DEVICE State& state() {
    __shared__ State shared;
    return shared;
  }
};

}  // namespace freenorm::detail
