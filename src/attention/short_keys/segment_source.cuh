// Turns the units that a short-KV kernel claims into its series of segments. A segment comes once
// for each KV block.
#pragma once

#include "attention/short_keys/params.h"
#include "hopper/elect.cuh"
#include "hopper/work_pipeline.cuh"
#include "scheduler/scheduler.cuh"

namespace freenorm::detail {

// Two stages are enough. Going forward, a warpgroup cannot release its keys before its next tile is
// loaded, which is at most three segments later. The keys' producer has taken one of those by then.
using SegmentPipeline = WorkPipeline<SequenceSegment, 2>;

// It lives in shared memory, since the warp that uses it has few registers. That whole warp calls
// each member. `on_slice(index)` is called for each slice that the CTA starts, and what it writes
// is visible to the readers of that slice's segments.
class SegmentSource {
 public:
  template <class OnSlice>
  FREENORM_DEVICE void start(const ShortKeysParams& params, int seat, OnSlice on_slice) {
    Scheduler scheduler(params.queues, seat);
    start_slice(params, scheduler.take_own_unit(params.schedule.units()), on_slice);
    save(scheduler_, scheduler);
    save(posted_, 0U);
    save(kv_block_, 0);
  }

  // Posts the next segment that is not empty, or else a blank one, and returns whether there was
  // one. It helps another group only once the readers have released all the segments before. After
  // the blank one, the warp must call Scheduler::leave.
  template <class OnSlice>
  FREENORM_DEVICE bool post_next(const ShortKeysParams& params, SegmentPipeline& segments,
                                 OnSlice on_slice) {
    const SequenceSegment segment = next(params, segments, on_slice);
    const std::uint32_t count = posted_;
    save(posted_, count + 1);
    segments.post(count, segment);
    return segment.exists();
  }

 private:
  template <class OnSlice>
  FREENORM_DEVICE SequenceSegment next(const ShortKeysParams& params,
                                       const SegmentPipeline& segments, OnSlice on_slice) {
    const AttentionSchedule& schedule = params.schedule;
#pragma unroll 1
    for (;;) {
      int sequence = slice_.sequence;
      SequenceSegment segment = schedule.next_segment(slice_, sequence);
      if (segment.exists()) {
        const int kv_block = kv_block_;
        segment.tag.set_kv_block(kv_block);
        const bool repeats = kv_block + 1 < params.kv_blocks;
        save(kv_block_, repeats ? kv_block + 1 : 0);
        save(slice_.sequence, repeats ? segment.sequence : sequence);
        return segment;
      }
      Scheduler scheduler = as_uniform_struct(scheduler_);
      if (params.queues.has_claims && scheduler.helps_next()) {
        segments.wait_for_backlog(posted_, 0);
      }
      const WorkUnit unit = scheduler.next(params.queues, [&](int) { return schedule.units(); });
      if (!unit.exists()) {
        return {};
      }
      save(scheduler_, scheduler);
      start_slice(params, unit, on_slice);
    }
  }

  template <class OnSlice>
  FREENORM_DEVICE void start_slice(const ShortKeysParams& params, WorkUnit unit, OnSlice on_slice) {
    const int index = unit.queue / params.queues.kinds * params.schedule.units() + unit.position;
    save(slice_, params.schedule.slice(index));
    on_slice(index);
  }

  template <class Value>
  static FREENORM_DEVICE void save(Value& place, const Value& value) {
    __syncwarp();  // Guards overwriting what other lanes were reading.
    elect_one([&] { place = value; });
  }

  Scheduler scheduler_;
  Slice slice_;
  int kv_block_;  // That of the next segment.
  std::uint32_t posted_;
};

}  // namespace freenorm::detail
