// Softmax over blocks of keys, by the online method of Milakov and Gimelshein.
#pragma once

#include <cfloat>

#include "norm/fragment_norm.cuh"

namespace freenorm::detail {

inline constexpr float kLog2E = 1.44269504F;

// For a warp's 16 rows. Weights are relative to the greatest score so far. Exponents are to base 2.
class OnlineSoftmax {
 public:
  // `rate` takes a score to an exponent, and is positive.
  template <int kKeys>
  FREENORM_DEVICE void weigh(Accumulator<kKeys>& scores, float rate) {
    float2 chains[kHalves] = {scores.pairs[0][0], scores.pairs[0][1]};
    scores.for_each([&](float2 pair, int, int half) {
      chains[half] = {fmaxf(chains[half].x, pair.x), fmaxf(chains[half].y, pair.y)};
    });
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      float top = fmaxf(chains[half].x, chains[half].y);
      top = fmaxf(top, __shfl_xor_sync(kWholeWarp, top, 1));
      top = fmaxf(top, __shfl_xor_sync(kWholeWarp, top, 2));
      const float peak = fmaxf(peaks_.half[half], top * rate);
      decays_.half[half] = exp2f(peaks_.half[half] - peak);
      peaks_.half[half] = peak;
    }
    scores.for_each([&](float2& pair, int, int half) {
      const float shift = -peaks_.half[half];
      pair = {exp2f(fmaf(pair.x, rate, shift)), exp2f(fmaf(pair.y, rate, shift))};
    });
    const PerRow<float> sums =
        lane_sums(scores, [](float sum, float weight) { return sum + weight; });
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      sums_.half[half] = fmaf(sums_.half[half], decays_.half[half], sums.half[half]);
    }
  }

  // Brings a sum over the earlier blocks to the scale of the latest.
  template <int kSize>
  FREENORM_DEVICE void rescale(Accumulator<kSize>& rows) const {
    scale_rows(rows, decays_);
  }

  // Divides by the sum of the weights. Returns the logarithm of that for the lane's own row.
  template <int kSize>
  FREENORM_DEVICE float finish(Accumulator<kSize>& rows) const {
    const float sum = own_row_sum(sums_);
    scale_rows(rows, sum > 0 ? __fdividef(1, sum) : 0);
    return peaks_.own() + __log2f(sum);
  }

 private:
  PerRow<float> peaks_{-FLT_MAX, -FLT_MAX};  // Finite, so that a hidden score gives no NaN.
  PerRow<float> decays_{};
  PerRow<float> sums_{};  // The lane's share.
};

}  // namespace freenorm::detail
