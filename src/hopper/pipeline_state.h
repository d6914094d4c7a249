// Which barriers of a dealt ring belong to a turn, and in which phase.
//
// A barrier tells only two phases apart, so a consumer that skips ahead could mistake a stage's
// last lap for the one that it wants. So there are more `full` barriers, or signals, than stages.
#pragma once

#include <bit>
#include <cstdint>

#include "device/portable.h"

namespace freenorm::detail {

// A consumer may wait for a turn that is up to `kMaxStride` past the last that it has seen full.
template <std::uint32_t kStages, std::uint32_t kMaxStride>
struct PipelineState {
  // When a turn is full, all that are a lap older have been released, and so have been full too.
  static constexpr std::uint32_t kFullBarriers = std::bit_ceil(kStages + kMaxStride);

  static FREENORM_HOST_DEVICE std::uint32_t stage_of(std::uint32_t count) {
    return count % kStages;
  }

  static FREENORM_HOST_DEVICE std::uint32_t full_barrier_of(std::uint32_t count) {
    return count % kFullBarriers;
  }

  // A new barrier passes a wait for parity 1, so the first lap finds its stages empty.
  static FREENORM_HOST_DEVICE std::uint32_t empty_phase(std::uint32_t count) {
    return (count / kStages + 1) % 2;
  }

  static FREENORM_HOST_DEVICE std::uint32_t full_phase(std::uint32_t count) {
    return count / kFullBarriers % 2;
  }
};

}  // namespace freenorm::detail
