// Gives each peer group the next work tile that no other group has claimed. Masks and varlen keys
// make work tiles too unequal to divide beforehand.
#pragma once

#include <cuda/atomic>

#include "attention/long_keys/params.h"
#include "hopper/round_robin_pipeline.cuh"
#include "norm/row_exchange.cuh"

namespace freenorm::detail {

using GlobalCounter = cuda::atomic_ref<int, cuda::thread_scope_device>;

// The scheduler's memory, the queue, starts with the count of claims. If peer groups have several
// CTAs, a relay word for each group and for each slot follows, in which a group's first CTA tells
// its peers which slot comes next.
class DynamicTileScheduler {
 public:
  FREENORM_DEVICE DynamicTileScheduler(const LongKeysParams& params, PeerGroup peers)
      : params_(params), peers_(peers), size_(params.work_tiles.size()), relay_(peers.index) {}

  // Called by a whole warp. Claims the next slot, and returns false if none was left.
  FREENORM_DEVICE bool claim() {
    int ordinal = 0;
    if (peers_.rank > 0) {
      spin_until("the peer group's next work tile", [&] {
        ordinal = relay().load(cuda::memory_order_relaxed);
        return __all_sync(kWholeWarp, ordinal != 0);
      });
    } else if (lane_index() == 0) {
      ordinal = GlobalCounter(*params_.queue).fetch_add(1, cuda::memory_order_relaxed) + 1;
      if (peers_.count > 1) {
        relay().store(ordinal, cuda::memory_order_relaxed);
      }
    }
    index_ = as_uniform(ordinal) - 1;
    relay_ = static_cast<int>(gridDim.x) / peers_.count + index_;
    return index_ < size_;
  }

  // The slot that was last claimed.
  [[nodiscard]] FREENORM_DEVICE int index() const { return index_; }

 private:
  [[nodiscard]] FREENORM_DEVICE GlobalCounter relay() const {
    return GlobalCounter(params_.queue[1 + relay_]);
  }

  const LongKeysParams& params_;
  PeerGroup peers_;
  int size_;
  int relay_;
  int index_ = 0;
};

// Passes a CTA's work tiles from the warp that claims them to the other warps. A blank work tile
// ends the series.
template <class Work>
struct WorkPipeline {
  static constexpr int kStages = 2;

  Work work_tiles[kStages];
  RoundRobinPipeline<kStages, 1> stages;

  // A whole warp calls `post` or `for_each`.
  FREENORM_DEVICE void post(std::uint32_t count, const Work& work) {
    stages.produce(count, 0, [&](Barrier&) { work_tiles[stages.stage_of(count)] = work; });
  }

  // Calls `function(work)` for each work tile, until the blank one.
  template <class Function>
  FREENORM_DEVICE void for_each(Function function) {
#pragma unroll 1
    for (std::uint32_t count = 0;; ++count) {
      stages.consumer_wait(count);
      const Work work = as_uniform_struct(work_tiles[stages.stage_of(count)]);
      // One lane releases the stage for all lanes, and a shuffle does not order their reads.
      __syncwarp();
      stages.consumer_release(count);
      if (!work.exists()) {
        return;
      }
      function(work);
    }
  }
};

}  // namespace freenorm::detail
