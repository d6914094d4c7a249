// What the lanes of a warp do together, in a form that a host can run too.
#pragma once

#include <cstring>

#include "device/portable.h"

namespace freenorm::detail {

// How many of a warp's lanes the predicate holds for. On the device, each lane tries its own.
template <class Predicate>
FREENORM_HOST_DEVICE int count_lanes(Predicate predicate) {
#ifdef __CUDA_ARCH__
  return __popc(__ballot_sync(kWholeWarp, predicate(threadIdx.x % kWarpSize)));
#else
  int count = 0;
  for (int lane = 0; lane < kWarpSize; ++lane) {
    count += predicate(lane) ? 1 : 0;
  }
  return count;
#endif
}

// Returns a value that all of a warp's lanes have. The shuffle proves that to the compiler, which
// then keeps what follows from the value in uniform registers.
FREENORM_HOST_DEVICE int as_uniform(int value) {
#ifdef __CUDA_ARCH__
  return __shfl_sync(kWholeWarp, value, 0);
#else
  return value;
#endif
}

// Applies as_uniform to each member of a struct of ints.
template <class Ints>
FREENORM_HOST_DEVICE Ints as_uniform_struct(Ints ints) {
  int members[sizeof ints / sizeof(int)];
  std::memcpy(members, &ints, sizeof ints);
  for (int& member : members) {
    member = as_uniform(member);
  }
  std::memcpy(&ints, members, sizeof ints);
  return ints;
}

// The last index below `count` that a predicate holds for, or zero. Each round cuts the range into
// 32. If the predicate holds again after it has failed, the result is still within the range.
template <class Predicate>
FREENORM_HOST_DEVICE int last_where(int count, Predicate predicate) {
  int first = 0;
  for (int left = count; left > 1;) {
    const int stride = ceil_div(left, kWarpSize);
    const int passed = count_lanes([&](int lane) {
      return lane > 0 && lane * stride < left && predicate(first + lane * stride);
    });
    first += passed * stride;
    left = left - passed * stride < stride ? left - passed * stride : stride;
  }
  return first;
}

}  // namespace freenorm::detail
