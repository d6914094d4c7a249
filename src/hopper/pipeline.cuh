// A pipeline of shared-memory stages, used in a circle, between one producer and the consumer
// warps.
#pragma once

#include <cstddef>
#include <cstdint>

#include "hopper/elect.cuh"
#include "hopper/geometry.h"
#include "hopper/wait.cuh"

namespace freenorm::detail {

template <int kMaxStages>
struct PipelineBarriers {
  // The producer arrives and TMA counts bytes; consumers wait. Guards reading a stage.
  Barrier full[kMaxStages];
  // Each consumer warp of every sharer arrives; the producer waits. Guards overwriting the stage in
  // any of the sharers, which a multicast does.
  Barrier empty[kMaxStages];

  FREENORM_DEVICE void initialize(int consumer_warps, int sharers, int stages = kMaxStages) {
    for (int stage = 0; stage < stages; ++stage) {
      full[stage].init(1);
      empty[stage].init(consumer_warps * sharers);
    }
  }
};

struct PipelineBuffers {
  void* data;
  int stages;
  int stage_bytes;
};

// The CTAs of a cluster that fill each other's stages by multicast.
struct Sharers {
  int first_rank;
  int count;

  static FREENORM_DEVICE Sharers only_this_cta() {
    return {static_cast<int>(cute::block_rank_in_cluster()), 1};
  }
};

struct Stage {
  std::byte* data;
  Barrier* full;
};

// The producer's or a consumer's position in the pipeline. Both sides, in every sharer, must pass
// through the same sequence of stages.
class Pipeline {
 public:
  template <int kMaxStages>
  FREENORM_DEVICE Pipeline(PipelineBuffers buffers, PipelineBarriers<kMaxStages>& barriers,
                           Sharers sharers)
      : buffers_(buffers), full_(barriers.full), empty_(barriers.empty), sharers_(sharers) {}

  // Called by the producer. Waits until the next stage is empty, and returns it. The stage becomes
  // full when `bytes` have landed.
  FREENORM_DEVICE Stage producer_acquire(std::uint32_t bytes) {
    advance_to_empty();
    full_[latest_].arrive_and_expect_tx(bytes);
    return {data(latest_), &full_[latest_]};
  }

  // Called by a whole producer warp. Waits until the next stage is empty, and has one lane call
  // `start(stage)`. The stage becomes full when `bytes` have landed, and whatever else `start`
  // wrote is then visible too.
  template <class Start>
  FREENORM_DEVICE void produce(std::uint32_t bytes, Start start) {
    advance_to_empty();
    elect_one([&] {
      start(Stage{data(latest_), &full_[latest_]});
      full_[latest_].arrive_and_expect_tx(bytes);
    });
  }

  // Called by a whole producer warp. Fills the next stage by the ordinary stores of `write(data)`.
  template <class Write>
  FREENORM_DEVICE void fill(Write write) {
    advance_to_empty();
    write(data(latest_));
    __syncwarp();
    elect_one([&] { full_[latest_].arrive(); });
  }

  // Called by a consumer warp. Waits until the next stage is full, and returns it.
  FREENORM_DEVICE std::byte* consumer_wait() {
    advance();
    wait("a full stage", full_[latest_], phase_);
    return data(latest_);
  }

  // Called by a consumer warp, once it has finished reading the stage. Lane i tells sharer i.
  FREENORM_DEVICE void consumer_release(int stage, bool predicate = true) const {
    empty_[stage].arrive(sharers_.first_rank + lane_index(),
                         predicate && lane_index() < sharers_.count);
  }

  // The same for the latest stage, where the lanes may have read it at different times.
  FREENORM_DEVICE void release_from_warp(bool predicate = true) const {
    __syncwarp();
    consumer_release(latest_, predicate);
    __syncwarp();  // Lets the lanes rejoin here. See elect_one.
  }

  // Called by a consumer warp. Passes the next stage to `function`, which must finish reading it.
  template <class Function>
  FREENORM_DEVICE void use(Function function) {
    function(consumer_wait());
    __syncwarp();
    consumer_release(latest_);
  }

  // Moves past `stages` stages that another warp deals with. `stages` is at least one.
  FREENORM_DEVICE void skip(int stages) {
    const auto position = static_cast<unsigned>(latest_ + stages);
    latest_ = position % buffers_.stages;
    phase_ ^= position / buffers_.stages % 2;
  }

  // The stage that was last acquired, waited for or skipped.
  [[nodiscard]] FREENORM_DEVICE int latest() const { return latest_; }

  [[nodiscard]] FREENORM_DEVICE std::byte* data(int stage) const {
    return static_cast<std::byte*>(buffers_.data) + stage * buffers_.stage_bytes;
  }

 private:
  FREENORM_DEVICE void advance() {
    if (++latest_ == buffers_.stages) {
      latest_ = 0;
      phase_ ^= 1;
    }
  }

  FREENORM_DEVICE void advance_to_empty() {
    advance();
    wait("an empty stage", empty_[latest_], phase_ ^ 1);
  }

  PipelineBuffers buffers_;
  Barrier* full_;
  Barrier* empty_;
  Sharers sharers_;
  int latest_ = -1;
  std::uint32_t phase_ = 0;
};

}  // namespace freenorm::detail
