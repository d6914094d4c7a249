// A ring of shared-memory stages between one producer and the consumer warps.
#pragma once

#include <cstddef>
#include <cstdint>

#include "hopper/geometry.h"
#include "hopper/thread.cuh"
#include "hopper/wait.cuh"

namespace freenorm::detail {

template <int kMaxStages>
struct PipelineBarriers {
  // The producer arrives and the copy engine counts bytes; consumers wait. Guards reading a stage.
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

// The CTAs of a cluster that fill each other's stages.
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

// One side's position in the ring. Both sides, in every sharer, must pass through the same sequence
// of stages.
class Pipeline {
 public:
  template <int kMaxStages>
  FREENORM_DEVICE Pipeline(PipelineBuffers buffers, PipelineBarriers<kMaxStages>& barriers,
                           Sharers sharers)
      : buffers_(buffers), full_(barriers.full), empty_(barriers.empty), sharers_(sharers) {}

  // For the producer: the next stage, once empty. It becomes full when `bytes` have landed.
  FREENORM_DEVICE Stage producer_acquire(std::uint32_t bytes) {
    advance_to_empty();
    full_[latest_].arrive_and_expect_tx(bytes);
    return {data(latest_), &full_[latest_]};
  }

  // The same for a whole warp, of which one lane calls `start(stage)`. Whatever else that writes is
  // there too when the stage is full.
  template <class Start>
  FREENORM_DEVICE void produce(std::uint32_t bytes, Start start) {
    advance_to_empty();
    elect_one([&] {
      start(Stage{data(latest_), &full_[latest_]});
      full_[latest_].arrive_and_expect_tx(bytes);
    });
  }

  // For a whole warp, as the producer: fills the next stage by the ordinary stores of
  // `write(data)`.
  template <class Write>
  FREENORM_DEVICE void fill(Write write) {
    advance_to_empty();
    write(data(latest_));
    __syncwarp();
    elect_one([&] { full_[latest_].arrive(); });
  }

  // For a consumer warp: the next stage, once full.
  FREENORM_DEVICE std::byte* consumer_wait() {
    advance();
    wait("a full stage", full_[latest_], phase_);
    return data(latest_);
  }

  // For a consumer warp, once it has finished reading the stage. Lane i tells sharer i.
  FREENORM_DEVICE void consumer_release(int stage, bool predicate = true) const {
    empty_[stage].arrive(sharers_.first_rank + lane_index(),
                         predicate && lane_index() < sharers_.count);
  }

  // For a consumer warp: passes the next stage to `function`, which must finish reading it.
  template <class Function>
  FREENORM_DEVICE void use(Function function) {
    function(consumer_wait());
    __syncwarp();
    consumer_release(latest_);
  }

  // Moves past stages that someone else deals with: at least one.
  FREENORM_DEVICE void skip(int stages) {
    const auto position = static_cast<unsigned>(latest_ + stages);
    latest_ = position % buffers_.stages;
    phase_ ^= position / buffers_.stages % 2;
  }

  // The stage that was last acquired, taken or skipped.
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
