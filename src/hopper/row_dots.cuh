// Sums along a warp's 16 rows, on the tensor cores.
//
// A packed strip has the layout of mma.sync's first operand, and each half of one that of its
// second. So a strip's dot products take two instructions, where unpacking and adding takes 24.
#pragma once

#include <cute/arch/mma_sm80.hpp>

#include "hopper/fragment.cuh"

namespace freenorm::detail {

// 16 x 8 sums of products, in fp32.
template <class Element>
struct WarpProduct {
  float2 pairs[kHalves] = {};

  // Adds `a @ b.T`, where b has eight rows, and the lane has the pairs `low` and `high` of one.
  FREENORM_DEVICE void add(PackedStrip a, std::uint32_t low, std::uint32_t high) {
    using Atom =
        std::conditional_t<std::is_same_v<Element, BFloat16>, cute::SM80_16x8x16_F32BF16BF16F32_TN,
                           cute::SM80_16x8x16_F32F16F16F32_TN>;
    auto& [upper, lower] = pairs;
    Atom::fma(upper.x, upper.y, lower.x, lower.y, a.pairs[0][0], a.pairs[0][1], a.pairs[1][0],
              a.pairs[1][1], low, high, upper.x, upper.y, lower.x, lower.y);
  }
};

// Each row of one operand meets every row of the other, and the diagonal is kept. So a NaN stays in
// its row.
template <class Element>
class RowDots {
 public:
  FREENORM_DEVICE void add(PackedStrip a, PackedStrip b) {
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      with_half_[half].add(a, b.pairs[0][half], b.pairs[1][half]);
      if constexpr (kSumsStripsApart) {
        earlier_.half[half] += diagonal(half);
        // With a plain zero, ptxas would put off the additions, and spill.
        with_half_[half].pairs[half] = {0 * earlier_.half[half], 0 * earlier_.half[half]};
      }
    }
  }

  [[nodiscard]] FREENORM_DEVICE PerRow<float> totals() const {
    const auto total = [&](int half) {
      return __shfl_sync(kWholeWarp, kSumsStripsApart ? earlier_.half[half] : diagonal(half),
                         quad_index() / 2, kQuadSize);
    };
    return {total(0), total(1)};
  }

 private:
  // The tensor cores truncate each term at the precision of the sum so far. After a dominant value,
  // they would lose enough of the row to show in fp16.
  static constexpr bool kSumsStripsApart = std::is_same_v<Element, Float16>;

  // One lane of each quad has it.
  [[nodiscard]] FREENORM_DEVICE float diagonal(int half) const {
    const float2 pair = with_half_[half].pairs[half];
    return quad_index() % 2 == 0 ? pair.x : pair.y;
  }

  WarpProduct<Element> with_half_[kHalves];
  PerRow<float> earlier_ = {};
};

template <class Element>
class RowSums {
 public:
  FREENORM_DEVICE void add(PackedStrip strip) {
    const std::uint32_t ones = pack<Element>(float2{1, 1});
    with_ones_.add(strip, ones, ones);
  }

  [[nodiscard]] FREENORM_DEVICE PerRow<float> totals() const {
    return {with_ones_.pairs[0].x, with_ones_.pairs[1].x};
  }

 private:
  WarpProduct<Element> with_ones_;
};

}  // namespace freenorm::detail
