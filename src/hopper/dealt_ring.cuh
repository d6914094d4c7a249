// A ring of shared-memory stages for consumers that each take only some of them.
//
// A barrier tells only two phases apart, so a consumer that skips ahead could mistake a stage's
// last lap for the one that it wants. This ring has more `full` barriers than stages. Both sides
// name a use of a stage by its turn: the number of uses before it.
#pragma once

#include <bit>
#include <cstdint>

#include "hopper/thread.cuh"
#include "hopper/wait.cuh"

namespace freenorm::detail {

// A consumer may wait for a turn that is up to `kMaxStride` past the last that it has seen full.
template <std::uint32_t kStages, std::uint32_t kMaxStride>
class DealtRing {
 public:
  FREENORM_DEVICE void initialize(int consumer_warps, int producer_warps = 1) {
    for (Barrier& barrier : full_) {
      barrier.init(producer_warps);
    }
    for (Barrier& barrier : empty_) {
      barrier.init(consumer_warps);
    }
  }

  static FREENORM_DEVICE std::uint32_t stage_of(std::uint32_t turn) { return turn % kStages; }

  // For a whole warp, which goes through every turn in order. Once the stage is empty, one lane
  // calls `start(barrier)`. It is full when `bytes` have landed, and whatever else that writes.
  template <class Start>
  FREENORM_DEVICE void produce(std::uint32_t turn, std::uint32_t bytes, Start start) {
    wait_until_empty(turn);
    in_one_lane([&] {
      start(full_[turn % kSignals]);
      full_[turn % kSignals].arrive_and_expect_tx(bytes);
    });
  }

  // With these two, each producer warp can write its part of a stage itself.
  FREENORM_DEVICE void wait_until_empty(std::uint32_t turn) const {
    wait("an empty stage", empty_[stage_of(turn)], (turn / kStages + 1) % 2);
  }

  FREENORM_DEVICE void publish(std::uint32_t turn) {
    if (lane_index() == 0) {
      full_[turn % kSignals].arrive();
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
    wait("a full stage", full_[turn % kSignals], turn / kSignals % 2);
  }

  // For a consumer warp, once it has finished reading the stage.
  FREENORM_DEVICE void release(std::uint32_t turn, bool predicate = true) {
    if (predicate && lane_index() == 0) {
      empty_[stage_of(turn)].arrive();
    }
  }

 private:
  // When a turn is full, all that are a lap older have been released, and so have been full too.
  static constexpr std::uint32_t kSignals = std::bit_ceil(kStages + kMaxStride);

  // Producers arrive and the copy engine counts bytes; consumers wait. Guards reading a stage.
  Barrier full_[kSignals];
  // Each consumer warp of the turn arrives; producers wait. Guards overwriting the stage.
  Barrier empty_[kStages];
};

}  // namespace freenorm::detail
