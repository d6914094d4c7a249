// Adds up the splits' parts of one chunk of a row.
#pragma once

#include <cfloat>

#include "attention/score_activation.h"
#include "device/chunk.cuh"

namespace freenorm::detail {

// The parts of a softmax are weighted, relative to the highest peak among them. Any other part has
// a blank total, and so a weight of one. `rate` is softmax_rate.
struct PartSum {
  WideChunk values;
  float peak;
  float weight;

  // The peak is finite, so that a split that saw no key gives no NaN.
  static FREENORM_DEVICE PartSum of_none() { return {{}, -FLT_MAX, 0}; }

  FREENORM_DEVICE void add(const WideChunk& part, SoftmaxTotal total, float rate) {
    const float own_weight = exp2f(total.log_sum);
    PartSum other{{}, total.peak, own_weight};
    for_each_element([&](int i) { other.values[i] = part[i] * own_weight; });
    add(other, rate);
  }

  FREENORM_DEVICE void add(const PartSum& other, float rate) {
    const float highest = fmaxf(peak, other.peak);
    const float own_decay = exp2f((peak - highest) * rate);
    const float decay = exp2f((other.peak - highest) * rate);
    for_each_element(
        [&](int i) { values[i] = fmaf(other.values[i], decay, values[i] * own_decay); });
    weight = fmaf(other.weight, decay, weight * own_decay);
    peak = highest;
  }

  // Turns the sum of a softmax's parts into their weighted mean, and returns its total.
  FREENORM_DEVICE SoftmaxTotal finish_softmax() {
    const float factor = weight != 0 ? __fdividef(1, weight) : 1;
    for_each_element([&](int i) { values[i] *= factor; });
    return {peak, log2f(weight)};
  }
};

}  // namespace freenorm::detail
