// Softmax over KV blocks, by the online method of Milakov and Gimelshein.
#pragma once

#include <cfloat>

#include "attention/score_activation.h"
#include "norm/fragment_norm.cuh"

namespace freenorm::detail {

// The running softmax of a warp's 16 rows. A whole warp calls each member.
//
// A row's probs are relative to its peak: a running maximum that moves only when a score is well
// above it. So, as in FlashAttention-4, most KV blocks need no rescaling. Rescaling one row changes
// no bit of another.
class OnlineSoftmax {
 public:
  static FREENORM_DEVICE OnlineSoftmax of_scale(float scale) {
    OnlineSoftmax softmax;
    softmax.rate_ = softmax_rate(scale);
    return softmax;
  }

  // Only a positive scale can follow the maximum. Any other is applied here, before the masks.
  template <int kKeys>
  static FREENORM_DEVICE void apply_sign(Accumulator<kKeys>& scores, float scale) {
    if (scale <= 0) {
      scale_rows(scores, PerRow<float>{scale, scale});
    }
  }

  template <int kKeys>
  FREENORM_DEVICE void to_probs(Accumulator<kKeys>& scores) {
    const PerRow<float> tops = greatest(scores);
    has_moved_ = __any_sync(kWholeWarp, passes(tops, 0) || passes(tops, 1));
    if (has_moved_) {
      move_peaks(tops);
    }
    if (__builtin_expect(has_pivots_, 0)) {
      for_each_strip(scores,
                     [&](Strip& strip, int) { strip = centered(strip, {pivot(0), pivot(1)}); });
    }
    scores.for_each([&](float2& pair, int, int half) {
      const float shift = shifts_.half[half];
      pair = {exp2f(fmaf(pair.x, rate_, shift)), exp2f(fmaf(pair.y, rate_, shift))};
    });
    const PerRow<float> sums = lane_sums(scores, [](float sum, float prob) { return sum + prob; });
    sums_ = {sums_.half[0] + sums.half[0], sums_.half[1] + sums.half[1]};
  }

  // Brings a sum over the earlier KV blocks to the scale of the latest.
  template <int kSize>
  FREENORM_DEVICE void rescale(Accumulator<kSize>& rows) const {
    if (has_moved_) {
      scale_rows(rows, decays_);
    }
  }

  // Multiplies `rows` by `factor` over the sum of the probs. Returns that of the lane's own row.
  template <int kSize>
  FREENORM_DEVICE SoftmaxTotal finish(Accumulator<kSize>& rows, float factor) const {
    const float sum = own_row_sum(sums_);
    scale_rows(rows, sum > 0 ? __fdividef(factor, sum) : 0);
    return {peaks_.own(), __log2f(sum)};
  }

  [[nodiscard]] FREENORM_DEVICE float rate() const { return rate_; }

 private:
  // kSlack and kLargePeak are exponents of 2. The slack is small, so that a score that dominates
  // its row is mostly the peak, whose prob rounds exactly.
  static constexpr float kSlack = 4;
  static constexpr float kLargePeak = 1024;

  template <int kKeys>
  static FREENORM_DEVICE PerRow<float> greatest(Accumulator<kKeys>& scores) {
    float2 chains[kHalves] = {scores.pairs[0][0], scores.pairs[0][1]};
    scores.for_each([&](float2 pair, int, int half) {
      chains[half] = {fmaxf(chains[half].x, pair.x), fmaxf(chains[half].y, pair.y)};
    });
    const auto over_quad = [](float2 chain) {
      float top = fmaxf(chain.x, chain.y);
      top = fmaxf(top, __shfl_xor_sync(kWholeWarp, top, 1));
      return fmaxf(top, __shfl_xor_sync(kWholeWarp, top, 2));
    };
    return {over_quad(chains[0]), over_quad(chains[1])};
  }

  [[nodiscard]] FREENORM_DEVICE bool passes(PerRow<float> tops, int half) const {
    return (tops.half[half] - peaks_.half[half]) * rate_ > kSlack;
  }

  // A large peak is subtracted first, since the rounding of its exponent would show.
  [[nodiscard]] FREENORM_DEVICE float pivot(int half) const {
    return fabsf(peaks_.half[half] * rate_) > kLargePeak ? peaks_.half[half] : 0;
  }

  FREENORM_DEVICE void move_peaks(PerRow<float> tops) {
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      const float peak = passes(tops, half) ? tops.half[half] : peaks_.half[half];
      decays_.half[half] = exp2f((peaks_.half[half] - peak) * rate_);
      sums_.half[half] *= decays_.half[half];
      peaks_.half[half] = peak;
      shifts_.half[half] = (pivot(half) - peak) * rate_;
    }
    has_pivots_ = __any_sync(kWholeWarp, pivot(0) != 0 || pivot(1) != 0);
  }

  float rate_ = 0;  // The positive factor that turns a score into an exponent of 2.
  // The peaks start finite, so that a masked score gives no NaN.
  PerRow<float> peaks_{-FLT_MAX, -FLT_MAX};
  PerRow<float> shifts_{};
  PerRow<float> decays_{};
  PerRow<float> sums_{};    // The lane's share of the sums of the probs.
  bool has_moved_ = false;  // A peak moved in the latest KV block.
  bool has_pivots_ = false;
};

}  // namespace freenorm::detail
