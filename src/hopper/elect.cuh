// Chooses the lane that starts a warp's asynchronous work.
#pragma once

#include <cute/arch/cluster_sm90.hpp>

#include "warp/thread.cuh"

namespace freenorm::detail {

// Called by a whole warp. Calls `function` in one lane, the same one every time.
template <class Function>
FREENORM_DEVICE void elect_one(Function function) {
  if (cute::elect_one_sync() != 0) {
    function();
  }
  // Gives the lanes a place of their own to rejoin. If that fell together with the end of a uniform
  // branch, ptxas would take the values that merge there for divergent.
  __syncwarp();
}

}  // namespace freenorm::detail
