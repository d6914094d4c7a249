// Applies an activation to a tile of scores, in either pass.
#pragma once

#include "attention/score_activation.h"
#include "warp/fragment.cuh"

namespace freenorm::detail {

// Turns scores into probs, which is what the scores are called after any activation.
template <int kColumns, class Function>
FREENORM_DEVICE void activate(Accumulator<kColumns>& scores, Function activation) {
  scores.for_each([&](float2& pair, int, int) { pair = {activation(pair.x), activation(pair.y)}; });
}

// Turns scores into probs, and the gradient of the probs into the gradient of the scores.
template <int kColumns, class Function>
FREENORM_DEVICE void activate(Accumulator<kColumns>& scores, Accumulator<kColumns>& gradient,
                              Function activation) {
  scores.for_each([&](float2& pair, int group, int half) {
    float2& g = gradient.pairs[group][half];
    g = {g.x * activation.slope(pair.x), g.y * activation.slope(pair.y)};
    pair = {activation(pair.x), activation(pair.y)};
  });
}

}  // namespace freenorm::detail
