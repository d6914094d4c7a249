// The arithmetic of a norm's backward pass, for one strip of the accumulator layout.
#pragma once

#include "norm/row_gradient.h"
#include "warp/fragment.cuh"

namespace freenorm::detail {

FREENORM_DEVICE Strip centered(Strip strip, PerRow<float> means) {
  strip.for_each([&](float2& pair, int, int half) {
    pair = {pair.x - means.half[half], pair.y - means.half[half]};
  });
  return strip;
}

// Adds the products of a and b to the lane's sum for each row.
FREENORM_DEVICE void add_products(PerRow<float>& sums, Strip a, Strip b) {
  a.for_each([&](float2 pair, int group, int half) {
    const float2 other = b.pairs[group][half];
    sums.half[half] = fmaf(pair.y, other.y, fmaf(pair.x, other.x, sums.half[half]));
  });
}

// The gradient of the norm's input.
FREENORM_DEVICE Strip apply(const PerRow<InputGradient>& formula, Strip gradient,
                            Strip normalized) {
  normalized.for_each([&](float2& pair, int group, int half) {
    const float2 g = gradient.pairs[group][half];
    pair = {formula.half[half](g.x, pair.x), formula.half[half](g.y, pair.y)};
  });
  return normalized;
}

}  // namespace freenorm::detail
