// A ring of shared-memory stages between one producer thread and the consumer warps.
#pragma once

#include <cstddef>
#include <cstdint>

#include "hopper/geometry.h"
#include "hopper/thread.cuh"
#include "hopper/wait.cuh"

namespace freenorm::detail {

template <int kStages>
struct RingBarriers {
  // The producer arrives and the copy engine counts bytes; consumers wait. Guards reading a stage.
  Barrier full[kStages];
  // Each consumer warp of the whole cluster arrives; the producer waits. Guards overwriting the
  // stage in any of the cluster's CTAs, which a multicast does.
  Barrier empty[kStages];

  FREENORM_DEVICE void initialize(int consumer_warps, int cluster_size) {
    for (int stage = 0; stage < kStages; ++stage) {
      full[stage].init(1);
      empty[stage].init(consumer_warps * cluster_size);
    }
  }
};

struct Stage {
  std::byte* data;
  Barrier* full;
};

// One side's position in the ring. Both sides, in every CTA of a cluster, must pass through the
// same sequence of stages.
template <int kStages, int kStageBytes>
class StageRing {
 public:
  using Buffers = std::byte[kStages][kStageBytes];
  using Barriers = RingBarriers<kStages>;

  FREENORM_DEVICE StageRing(Buffers& buffers, Barriers& barriers, int cluster_size)
      : buffers_(buffers), barriers_(barriers), cluster_size_(cluster_size) {}

  // For the producer: the next stage, once empty. It becomes full when `bytes` have landed.
  FREENORM_DEVICE Stage acquire(std::uint32_t bytes) {
    advance();
    wait("an empty stage", barriers_.empty[latest_], lap_parity_ ^ 1);
    barriers_.full[latest_].arrive_and_expect_tx(bytes);
    return {data(latest_), &barriers_.full[latest_]};
  }

  // For a consumer warp: the next stage, once full.
  FREENORM_DEVICE std::byte* take() {
    advance();
    wait("a full stage", barriers_.full[latest_], lap_parity_);
    return data(latest_);
  }

  // For a consumer warp, once it has finished reading the stage. Lane i tells CTA i.
  FREENORM_DEVICE void release(int stage, bool predicate = true) const {
    barriers_.empty[stage].arrive(lane_index(), predicate && lane_index() < cluster_size_);
  }

  // Moves past stages that someone else deals with: at least one.
  FREENORM_DEVICE void skip(int stages) {
    const auto position = static_cast<unsigned>(latest_ + stages);
    latest_ = position % kStages;
    lap_parity_ ^= position / kStages % 2;
  }

  // The stage that was last acquired, taken or skipped.
  [[nodiscard]] FREENORM_DEVICE int latest() const { return latest_; }

  [[nodiscard]] FREENORM_DEVICE std::byte* data(int stage) const { return buffers_[stage]; }

 private:
  FREENORM_DEVICE void advance() {
    if (++latest_ == kStages) {
      latest_ = 0;
      lap_parity_ ^= 1;
    }
  }

  Buffers& buffers_;
  Barriers& barriers_;
  int cluster_size_;
  int latest_ = -1;
  std::uint32_t lap_parity_ = 0;
};

}  // namespace freenorm::detail
