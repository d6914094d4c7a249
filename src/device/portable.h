// Lets arithmetic that kernels use be compiled, and tested, by a host compiler too.
#pragma once

#include <type_traits>

#ifdef __CUDACC__
#define FREENORM_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define FREENORM_HOST_DEVICE inline
#endif

#define FREENORM_DEVICE __device__ __forceinline__

// Forces inlining of a lambda so large that nvcc might call it. What it captures would then leave
// the registers.
#define FREENORM_INLINE_LAMBDA __attribute__((always_inline))

namespace freenorm::detail {

inline constexpr int kWarpSize = 32;
inline constexpr unsigned kWholeWarp = 0xFFFFFFFFU;
inline constexpr int kWarpRows = 16;  // The rows of a product that one warp accumulates.

// Every GPU from Ampere on gives a CTA this much shared memory.
inline constexpr int kLeastSharedBytes = 99 * 1024;

// Calls `function` with the flag as a constant, so that a loop in it has no branch.
template <class Function>
FREENORM_HOST_DEVICE void with_flag(bool flag, Function function) {
  flag ? function(std::true_type{}) : function(std::false_type{});
}

// `0 <= index && index < end` in one comparison. The end is not negative.
FREENORM_HOST_DEVICE constexpr bool is_below(int index, int end) {
  return static_cast<unsigned>(index) < static_cast<unsigned>(end);
}

template <class Integer>
FREENORM_HOST_DEVICE constexpr Integer ceil_div(Integer dividend, Integer divisor) {
  return (dividend + divisor - 1) / divisor;
}

template <class Integer>
FREENORM_HOST_DEVICE constexpr Integer round_up(Integer value, Integer multiple) {
  return ceil_div(value, multiple) * multiple;
}

}  // namespace freenorm::detail
