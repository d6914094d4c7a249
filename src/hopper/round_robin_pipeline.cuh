// A pipeline whose consumers each read only some of its stages, usually in round-robin order.
//
// Producers and consumers name a use of a stage by its count: the number of uses before it.
#pragma once

#include <cstdint>

#include "hopper/elect.cuh"
#include "hopper/pipeline_state.h"
#include "hopper/wait.cuh"

namespace freenorm::detail {

template <std::uint32_t kStages, std::uint32_t kMaxStride>
class RoundRobinPipeline {
  using State = PipelineState<kStages, kMaxStride>;

 public:
  FREENORM_DEVICE void initialize(int consumer_warps, int producer_warps = 1) {
    for (Barrier& barrier : full_) {
      barrier.init(producer_warps);
    }
    for (Barrier& barrier : empty_) {
      barrier.init(consumer_warps);
    }
  }

  static FREENORM_DEVICE std::uint32_t stage_of(std::uint32_t count) {
    return State::stage_of(count);
  }

  // Called by a whole warp, which goes through every count in order. Once the stage is empty, one
  // lane calls `start(barrier)`. The stage becomes full when `bytes` have landed, and whatever else
  // `start` wrote is then visible too.
  template <class Start>
  FREENORM_DEVICE void produce(std::uint32_t count, std::uint32_t bytes, Start start) {
    producer_acquire(count);
    elect_one([&] {
      start(full_[State::full_barrier_of(count)]);
      full_[State::full_barrier_of(count)].arrive_and_expect_tx(bytes);
    });
  }

  // Between producer_acquire and producer_commit, each producer warp can write its own part of a
  // stage.
  FREENORM_DEVICE void producer_acquire(std::uint32_t count) const {
    wait("an empty stage", empty_[stage_of(count)], State::empty_phase(count));
  }

  FREENORM_DEVICE void producer_commit(std::uint32_t count) {
    if (lane_index() == 0) {
      full_[State::full_barrier_of(count)].arrive();
    }
  }

  // Called by one thread. Releases the stage on behalf of warps that will not read it any more.
  FREENORM_DEVICE void release_for(int warps, std::uint32_t count) {
#pragma unroll 1
    for (int warp = 0; warp < warps; ++warp) {
      empty_[stage_of(count)].arrive();
    }
  }

  [[nodiscard]] FREENORM_DEVICE bool is_full(std::uint32_t count) const {
    return full_[State::full_barrier_of(count)].test_wait(State::full_phase(count));
  }

  FREENORM_DEVICE void consumer_wait(std::uint32_t count) const {
    wait("a full stage", full_[State::full_barrier_of(count)], State::full_phase(count));
  }

  // Called by a consumer warp, once it has finished reading the stage.
  FREENORM_DEVICE void consumer_release(std::uint32_t count, bool predicate = true) {
    if (predicate && lane_index() == 0) {
      empty_[stage_of(count)].arrive();
    }
  }

 private:
  // Producers arrive and TMA counts bytes; consumers wait. Guards reading a stage.
  Barrier full_[State::kFullBarriers];
  // Each consumer warp that reads the stage arrives; producers wait. Guards overwriting the stage.
  Barrier empty_[kStages];
};

}  // namespace freenorm::detail
