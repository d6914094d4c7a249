// Passes descriptions of work from the warp that schedules them to the CTA's other warps.
#pragma once

#include "device/warp.h"
#include "hopper/elect.cuh"
#include "hopper/round_robin_pipeline.cuh"

namespace freenorm::detail {

// A blank description, which does not `exist`, ends the series. A count is the number of
// descriptions before one. A whole warp calls each member unless it says otherwise.
template <class Work, int kStages>
class WorkPipeline {
 public:
  // Called by one thread. A reader is a warp, or a lone thread.
  FREENORM_DEVICE void initialize(int readers) { stages_.initialize(readers); }

  FREENORM_DEVICE void post(std::uint32_t count, const Work& work) {
    stages_.produce(count, 0, [&](Barrier&) { items_[stages_.stage_of(count)] = work; });
  }

  // Waits until, of `posted` descriptions, at most `backlog` have not been released by all readers.
  // That is fewer than kStages.
  FREENORM_DEVICE void wait_for_backlog(std::uint32_t posted, int backlog) const {
    stages_.producer_acquire(posted + kStages - 1 - backlog);
  }

  // A reader waits for each description, reads it as often as it likes, and releases it.
  FREENORM_DEVICE void wait_for(std::uint32_t count) const { stages_.consumer_wait(count); }

  // If this is true, the reader need not wait.
  [[nodiscard]] FREENORM_DEVICE bool is_posted(std::uint32_t count) const {
    return stages_.is_full(count);
  }

  [[nodiscard]] FREENORM_DEVICE Work read(std::uint32_t count) const {
    return items_[stages_.stage_of(count)];
  }

  FREENORM_DEVICE void release(std::uint32_t count) {
    __syncwarp();  // One lane releases the stage for all lanes.
    stages_.consumer_release(count);
    __syncwarp();  // Lets the lanes rejoin here. See elect_one.
  }

  FREENORM_DEVICE Work take(std::uint32_t count) {
    wait_for(count);
    const Work work = as_uniform_struct(read(count));
    release(count);
    return work;
  }

  // Called by a lone thread.
  FREENORM_DEVICE Work take_alone(std::uint32_t count) {
    wait_for(count);
    const Work work = read(count);
    stages_.release_for(1, count);
    return work;
  }

  // Calls `function(work)` for each description, until the blank one.
  template <class Function>
  FREENORM_DEVICE void for_each(Function function) {
#pragma unroll 1
    for (std::uint32_t count = 0;; ++count) {
      const Work work = take(count);
      if (!work.exists()) {
        return;
      }
      function(work);
    }
  }

 private:
  Work items_[kStages];
  RoundRobinPipeline<kStages, 1> stages_;
};

}  // namespace freenorm::detail
