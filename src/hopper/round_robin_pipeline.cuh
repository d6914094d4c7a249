// A ring of shared-memory stages for consumers that each take only some of them.
//
// Both sides name a use of a stage by its turn: the number of uses before it.
#pragma once

#include <cstdint>

#include "hopper/pipeline_state.h"
#include "hopper/thread.cuh"
#include "hopper/wait.cuh"

namespace freenorm::detail {

template <std::uint32_t kStages, std::uint32_t kMaxStride>
class DealtRing {
  using Turn = Turns<kStages, kMaxStride>;

 public:
  FREENORM_DEVICE void initialize(int consumer_warps, int producer_warps = 1) {
    for (Barrier& barrier : full_) {
      barrier.init(producer_warps);
    }
    for (Barrier& barrier : empty_) {
      barrier.init(consumer_warps);
    }
  }

  static FREENORM_DEVICE std::uint32_t stage_of(std::uint32_t turn) { return Turn::stage_of(turn); }

  // For a whole warp, which goes through every turn in order. Once the stage is empty, one lane
  // calls `start(barrier)`. It is full when `bytes` have landed, and whatever else that writes.
  template <class Start>
  FREENORM_DEVICE void produce(std::uint32_t turn, std::uint32_t bytes, Start start) {
    wait_until_empty(turn);
    in_one_lane([&] {
      start(full_[Turn::signal_of(turn)]);
      full_[Turn::signal_of(turn)].arrive_and_expect_tx(bytes);
    });
  }

  // With these two, each producer warp can write its part of a stage itself.
  FREENORM_DEVICE void wait_until_empty(std::uint32_t turn) const {
    wait("an empty stage", empty_[stage_of(turn)], Turn::empty_parity(turn));
  }

  FREENORM_DEVICE void publish(std::uint32_t turn) {
    if (lane_index() == 0) {
      full_[Turn::signal_of(turn)].arrive();
    }
  }

  // Within `start`: releases the stage for warps that will not take it.
  FREENORM_DEVICE void release_for(int warps, std::uint32_t turn) {
#pragma unroll 1
    for (int warp = 0; warp < warps; ++warp) {
      empty_[stage_of(turn)].arrive();
    }
  }

  FREENORM_DEVICE void wait_until_full(std::uint32_t turn) const {
    wait("a full stage", full_[Turn::signal_of(turn)], Turn::full_parity(turn));
  }

  // For a consumer warp, once it has finished reading the stage.
  FREENORM_DEVICE void release(std::uint32_t turn, bool predicate = true) {
    if (predicate && lane_index() == 0) {
      empty_[stage_of(turn)].arrive();
    }
  }

 private:
  // Producers arrive and the copy engine counts bytes; consumers wait. Guards reading a stage.
  Barrier full_[Turn::kSignals];
  // Each consumer warp of the turn arrives; producers wait. Guards overwriting the stage.
  Barrier empty_[kStages];
};

}  // namespace freenorm::detail
