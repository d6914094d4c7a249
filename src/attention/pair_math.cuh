// Arithmetic on packed pairs of bf16. It takes under half the instructions of widening each
// element, computing and rounding again. fp16 lacks the range for a row's factors, and so goes
// without.
#pragma once

#include <type_traits>

#include "warp/fragment.cuh"

namespace freenorm::detail {

template <class Element>
inline constexpr bool kHasPairMath = std::is_same_v<Element, BFloat16>;

FREENORM_DEVICE std::uint32_t in_both_halves(float value) {
  return pack<BFloat16>(float2{value, value});
}

// `a * b + c`, rounded once.
FREENORM_DEVICE std::uint32_t multiply_add(std::uint32_t a, std::uint32_t b, std::uint32_t c) {
  using Pair = PairOf<BFloat16>;
  const Pair result = __hfma2(reinterpret_cast<const Pair&>(a), reinterpret_cast<const Pair&>(b),
                              reinterpret_cast<const Pair&>(c));
  return reinterpret_cast<const std::uint32_t&>(result);
}

// A factor as the sum of two bf16 values. The rounding of just one would bias a whole row.
struct PairFactor {
  float coarse;  // The factor, rounded.
  float rest;

  static FREENORM_DEVICE PairFactor of(float factor) {
    const float coarse = unpack<BFloat16>(in_both_halves(factor)).y;
    return {coarse, factor - coarse};
  }

  // `pair * factor + addend`
  [[nodiscard]] FREENORM_DEVICE std::uint32_t times(std::uint32_t pair,
                                                    std::uint32_t addend) const {
    return multiply_add(pair, in_both_halves(coarse),
                        multiply_add(pair, in_both_halves(rest), addend));
  }
};

}  // namespace freenorm::detail
