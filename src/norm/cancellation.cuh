// Finds the rows of a lazy LayerNorm whose mean has cancelled too much of the product.
#pragma once

#include "norm/fragment_norm.cuh"

namespace freenorm::detail {

// The tensor cores wait for this test, so it looks at only a few columns. A row is lost if what is
// left of those columns is below a share of what was subtracted. Weights that sum to zero hide the
// size of their partial sums, so a row is also lost if its deviation is below that share of its
// mean.
class Cancellation {
 public:
  FREENORM_DEVICE Cancellation(float share, PerRow<float> mean, PerRow<float> rstd) {
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      least_.half[half] = share * fabsf(mean.half[half]);
      remoteness_.half[half] = least_.half[half] * rstd.half[half];
    }
  }

  // Takes the lane's pair of the weights' sums, and what is `left` in those columns.
  FREENORM_DEVICE void add(float2 sums, PerRow<float2> left) {
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      shortfall_.half[half] += fmaf(least_.half[half], size_of(sums), -size_of(left.half[half]));
    }
  }

  // Called by a whole warp. If it returns false, no row is lost.
  [[nodiscard]] FREENORM_DEVICE bool is_suspect() const {
    return __any_sync(kWholeWarp, (fmaxf(shortfall_.half[0], shortfall_.half[1]) > 0) |
                                      (fmaxf(remoteness_.half[0], remoteness_.half[1]) > 1));
  }

  // Called by a whole warp. One lane's columns may be small by chance, but hardly those of a quad.
  [[nodiscard]] FREENORM_DEVICE PerRow<bool> lost_rows() const {
    const PerRow<float> total = share_in_quad(own_row_sum(shortfall_));
    return {total.half[0] > 0 || remoteness_.half[0] > 1,
            total.half[1] > 0 || remoteness_.half[1] > 1};
  }

 private:
  static FREENORM_DEVICE float size_of(float2 pair) { return fabsf(pair.x) + fabsf(pair.y); }

  PerRow<float> least_{};
  PerRow<float> remoteness_{};
  PerRow<float> shortfall_{};
};

}  // namespace freenorm::detail
