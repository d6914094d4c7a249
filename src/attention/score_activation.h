// The activations as attention applies them: to a scaled score, many times for each byte it moves.
#pragma once

#include <cmath>
#include <type_traits>

#include "device/activation.h"

namespace freenorm::detail {

// Scaled and TanhGated are functions of the raw score, and `slope` is their derivative with respect
// to that score.
template <class Function>
struct Scaled {
  float scale;

  FREENORM_HOST_DEVICE float operator()(float score) const { return Function{}(score * scale); }
  [[nodiscard]] FREENORM_HOST_DEVICE float slope(float score) const {
    return Function::slope(score * scale) * scale;
  }
};

// x * (1 + tanh(u)) / 2, where u is a polynomial in the score. The scale is folded into both.
template <bool kIsCubic>
struct TanhGated {
  float half_scale;
  float linear;
  float cubic;

  FREENORM_HOST_DEVICE float operator()(float score) const { return score * gate(score); }

  [[nodiscard]] FREENORM_HOST_DEVICE float slope(float score) const {
    if constexpr (kIsCubic) {  // The shorter form below would need more registers than there are.
      const float rate = fmaf(score * score, 3 * cubic * half_scale, linear * half_scale);
      return fmaf(fmaf(-tanh(score), tanh(score), 1) * score, rate, gate(score));
    }
    return fmaf((*this)(score), fmaf(-tanh(score), linear, linear), gate(score));
  }

  [[nodiscard]] FREENORM_HOST_DEVICE float tanh(float score) const {
    return quick_tanh(score * (kIsCubic ? fmaf(score * score, cubic, linear) : linear));
  }

  [[nodiscard]] FREENORM_HOST_DEVICE float gate(float score) const {
    return fmaf(tanh(score), half_scale, half_scale);
  }
};

// The positive factor that turns a score into softmax's exponent of 2. A scale that is not positive
// has been applied to the scores already.
FREENORM_HOST_DEVICE float softmax_rate(float scale) { return scale > 0 ? scale * kLog2E : kLog2E; }

// The sum of a row's exponentials. Apart, a large peak does not round the rest away.
struct alignas(8) SoftmaxTotal {
  float peak;     // A score.
  float log_sum;  // To base 2, of the exponentials over that of the peak.

  [[nodiscard]] FREENORM_HOST_DEVICE float lse(float rate) const {
    return fmaf(peak, rate, log_sum);
  }
};

// Calls `use` with the function object that computes `activation(scale * score)`.
template <class Use>
FREENORM_HOST_DEVICE void with_score_activation(Activation activation, float scale, Use use) {
  const float half = scale / 2;
  with_activation_or_identity(activation, [&]<class Function>(Function) {
    if constexpr (std::is_same_v<Function, GeluTanh>) {
      use(TanhGated<true>{half, kTanhLinear * half, kTanhCubic * half * scale * scale});
    } else if constexpr (std::is_same_v<Function, Silu>) {
      use(TanhGated<false>{half, half, 0});
    } else {
      use(Scaled<Function>{scale});
    }
  });
}

}  // namespace freenorm::detail
