// Turns a count in a RoundRobinPipeline into its stage, its barriers and their phases.
//
// A barrier tells only two phases apart, so a consumer that skips ahead could mistake a stage's
// previous use for the one that it wants. There are therefore more `full` barriers than stages.
#pragma once

#include <bit>
#include <cstdint>

#include "device/portable.h"

namespace freenorm::detail {

// A consumer may wait for a count that is up to `kMaxStride` past the last count that it has seen
// full.
template <std::uint32_t kStages, std::uint32_t kMaxStride>
struct PipelineState {
  // When a count is full, all counts that are at least kStages older have been released, and so
  // have been full too. A consumer that skips nothing has seen that for itself.
  static constexpr std::uint32_t kFullBarriers =
      std::bit_ceil(kMaxStride == 1 ? kStages : kStages + kMaxStride);

  static FREENORM_HOST_DEVICE std::uint32_t stage_of(std::uint32_t count) {
    return count % kStages;
  }

  static FREENORM_HOST_DEVICE std::uint32_t full_barrier_of(std::uint32_t count) {
    return count % kFullBarriers;
  }

  // A new barrier passes a wait for phase 1, so the first use of each stage finds it empty.
  static FREENORM_HOST_DEVICE std::uint32_t empty_phase(std::uint32_t count) {
    return (count / kStages + 1) % 2;
  }

  static FREENORM_HOST_DEVICE std::uint32_t full_phase(std::uint32_t count) {
    return count / kFullBarriers % 2;
  }
};

}  // namespace freenorm::detail
