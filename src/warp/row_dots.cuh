// Sums along a warp's 16 rows, on the tensor cores.
//
// A packed strip has the layout of mma.sync's first operand, and each half of one that of its
// second. So a strip's dot products take two instructions, where unpacking and adding takes 24.
#pragma once

#include "warp/mma.cuh"

namespace freenorm::detail {

// 16 x 8 sums of products, in fp32.
template <class Element>
struct WarpProduct {
  float2 pairs[kHalves] = {};

  template <class... Operands>
  FREENORM_DEVICE void add(Operands... operands) {
    mma<Element>(pairs, operands...);
  }
};

// The diagonal of one half of a WarpProduct: there, each row is multiplied by itself and by no
// other row. So a NaN stays in its row.
template <class Element>
class Diagonal {
 public:
  // Call `update` after each strip.
  FREENORM_DEVICE void update(float2& pair) {
    if constexpr (kSumsStripsApart) {
      earlier_ += in(pair);
      // With a plain zero, ptxas would put off the additions, and spill.
      pair = {0 * earlier_, 0 * earlier_};
    }
  }

  [[nodiscard]] FREENORM_DEVICE float total(float2 pair) const {
    return __shfl_sync(kWholeWarp, kSumsStripsApart ? earlier_ : in(pair), quad_index() / 2,
                       kQuadSize);
  }

 private:
  // The tensor cores truncate each term at the precision of the sum so far. After a dominant value,
  // they would lose enough of the row to show in fp16.
  static constexpr bool kSumsStripsApart = std::is_same_v<Element, Float16>;

  // Picks the diagonal's element from a pair. One lane of each quad has that element.
  static FREENORM_DEVICE float in(float2 pair) { return quad_index() % 2 == 0 ? pair.x : pair.y; }

  float earlier_ = 0;
};

template <class Element>
class RowDots {
 public:
  FREENORM_DEVICE void add(PackedStrip a, PackedStrip b) {
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      with_half_[half].add(a, b.pairs[0][half], b.pairs[1][half]);
      diagonals_[half].update(with_half_[half].pairs[half]);
    }
  }

  [[nodiscard]] FREENORM_DEVICE PerRow<float> totals() const {
    const auto total = [&](int half) {
      return diagonals_[half].total(with_half_[half].pairs[half]);
    };
    return {total(0), total(1)};
  }

 private:
  WarpProduct<Element> with_half_[kHalves];
  Diagonal<Element> diagonals_[kHalves];
};

// The dot products of each row of a with the same row of b, and the squared length of each row of
// b. One operand holds eight rows of both, which halves the work of two RowDots.
template <class Element>
class RowDotsAndSquares {
 public:
  // Adds two groups of columns, which make one strip.
  FREENORM_DEVICE void add(GroupOfTwo first, GroupOfTwo second) {
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      for (const GroupOfTwo& group : {first, second}) {
        of_half_[half].add(PerRow<std::uint32_t>{group.a.half[half], group.b.half[half]},
                           group.b.half[half]);
      }
      diagonals_[half][0].update(of_half_[half].pairs[0]);
      diagonals_[half][1].update(of_half_[half].pairs[1]);
    }
  }

  [[nodiscard]] FREENORM_DEVICE PerRow<float> dots() const { return {total(0, 0), total(1, 0)}; }
  [[nodiscard]] FREENORM_DEVICE PerRow<float> squares() const { return {total(0, 1), total(1, 1)}; }

 private:
  [[nodiscard]] FREENORM_DEVICE float total(int half, int matrix) const {
    return diagonals_[half][matrix].total(of_half_[half].pairs[matrix]);
  }

  WarpProduct<Element> of_half_[kHalves];
  Diagonal<Element> diagonals_[kHalves][2];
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
