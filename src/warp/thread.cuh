// Where a thread stands in its CTA.
#pragma once

#include "device/portable.h"

namespace freenorm::detail {

FREENORM_DEVICE int lane_index() { return threadIdx.x % kWarpSize; }

// The lane's index, read afresh, so that nothing derived from it is computed ahead of a loop and
// kept in a register.
FREENORM_DEVICE int fresh_lane_index() {
  int lane = 0;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  __builtin_assume(0 <= lane && lane < kWarpSize);
  return lane;
}

// Returns the value, but hides from nvcc where it came from. What is derived from it is then
// computed here, and not ahead of a loop.
FREENORM_DEVICE int opaque(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

// The warp's index in its CTA. The shuffle proves to the compiler that the result is uniform, so
// that addresses derived from it stay in uniform registers. Call it once, and pass the result on.
FREENORM_DEVICE int uniform_warp_index() {
  return __shfl_sync(kWholeWarp, threadIdx.x / kWarpSize, 0);
}

}  // namespace freenorm::detail
