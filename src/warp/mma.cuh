// A warp's products on the tensor cores of every GPU from Ampere on.
#pragma once

#include <cute/arch/mma_sm80.hpp>

#include "warp/fragment.cuh"

namespace freenorm::detail {

// Adds `a @ b.T` to one group of an accumulator. b has eight rows, and the lane has the pairs `low`
// and `high` of one.
template <class Element>
FREENORM_DEVICE void mma(float2 (&group)[kHalves], PackedStrip a, std::uint32_t low,
                         std::uint32_t high) {
  static_assert(kIs16BitFloat<Element>);
  using Atom =
      std::conditional_t<std::is_same_v<Element, BFloat16>, cute::SM80_16x8x16_F32BF16BF16F32_TN,
                         cute::SM80_16x8x16_F32F16F16F32_TN>;
  auto& [upper, lower] = group;
  Atom::fma(upper.x, upper.y, lower.x, lower.y, a.pairs[0][0], a.pairs[0][1], a.pairs[1][0],
            a.pairs[1][1], low, high, upper.x, upper.y, lower.x, lower.y);
}

// The same, where a and b have one group of columns.
template <class Element>
FREENORM_DEVICE void mma(float2 (&group)[kHalves], PerRow<std::uint32_t> a, std::uint32_t b) {
  static_assert(kIs16BitFloat<Element>);
  using Atom =
      std::conditional_t<std::is_same_v<Element, BFloat16>, cute::SM80_16x8x8_F32BF16BF16F32_TN,
                         cute::SM80_16x8x8_F32F16F16F32_TN>;
  auto& [upper, lower] = group;
  Atom::fma(upper.x, upper.y, lower.x, lower.y, a.half[0], a.half[1], b, upper.x, upper.y, lower.x,
            lower.y);
}

}  // namespace freenorm::detail
