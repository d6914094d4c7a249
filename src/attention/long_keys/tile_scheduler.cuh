// Hands out a long-KV kernel's work tiles. Masks and varlen keys make them too unequal to divide
// beforehand, so all peer groups claim from one queue, unless there is a group for each.
#pragma once

#include "attention/long_keys/params.h"
#include "hopper/work_pipeline.cuh"
#include "scheduler/scheduler.cuh"

namespace freenorm::detail {

// Passes a CTA's work tiles from the warp that claims them to the other warps.
template <class Work>
using WorkTilePipeline = WorkPipeline<Work, 2>;

// The `length` of the scheduler's queues.
FREENORM_DEVICE auto slots_in_queue(const LongKeysParams& params) {
  return [&](int) { return params.work_tiles.size() * params.splits.count(); };
}

// Called by a whole warp. Calls `function(slot, its work tile, its split)` for each slot that its
// peer group claims.
template <class Function>
FREENORM_DEVICE void for_each_claimed_slot(const LongKeysParams& params, int seat,
                                           Function function) {
  Scheduler scheduler(params.queues, seat);
  const int slots = slots_in_queue(params)(0);
#pragma unroll 1
  for (;;) {
    const WorkUnit unit = scheduler.next(params.queues, [&](int) { return slots; });
    const int slot = as_uniform(unit.queue + unit.position);
    if (!unit.exists() || slot >= slots) {
      Scheduler::leave(params.queues);
      return;
    }
    // Short work tiles wait for this warp, so a call with no splits is spared the division.
    const int splits = params.splits.count();
    const int work_tile = splits > 1 ? slot / splits : slot;
    function(slot, params.work_tiles.at(work_tile), slot - work_tile * splits);
  }
}

}  // namespace freenorm::detail
