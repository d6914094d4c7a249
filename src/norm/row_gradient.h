// The arithmetic of a norm's backward pass, for one row.
//
// With g the gradient of the normalized row, which is the output's gradient times the gain:
//
//   input gradient = rstd * (g - mean(g) - normalized * mean(g * normalized))
//
// RMSNorm has no mean(g).
#pragma once

#include "norm/pivoted_sums.h"

namespace freenorm::detail {

// The sums that the formula needs, over part of a row.
struct GradientSums {
  float values = 0;    // The sum of g. RMSNorm leaves it at zero.
  float products = 0;  // The sum of g * normalized.
};

FREENORM_HOST_DEVICE GradientSums merge(GradientSums a, GradientSums b) {
  return {a.values + b.values, a.products + b.products};
}

// Applies the formula for the input gradient, in two multiply-adds.
struct InputGradient {
  float of_gradient;
  float of_normalized;
  float offset;

  FREENORM_HOST_DEVICE float operator()(float gradient, float normalized) const {
    return fmaf(gradient, of_gradient, fmaf(normalized, of_normalized, offset));
  }
};

// Builds the formula for gradients that are given as `(g - pivot) / unit`.
FREENORM_HOST_DEVICE InputGradient input_gradient(GradientSums row, float count, float rstd,
                                                  float pivot = 0, float unit = 1) {
  return {rstd * unit, -rstd * divide_by_count(row.products, count),
          rstd * (pivot - divide_by_count(row.values, count))};
}

// GradientSums, together with the sums that make up for the rounding of normalized rows that were
// stored.
struct SegmentSums {
  GradientSums gradient = {};
  Sums normalized = {};

  FREENORM_HOST_DEVICE void add(float g, float value) {
    gradient = {gradient.values + g, fmaf(g, value, gradient.products)};
    normalized.add(value);
  }

  // The formula removes the part of g along the row, whose length and mean it takes for granted. If
  // one value dominates the row, that value's rounding changes both by more than what remains of g.
  // RMSNorm leaves both `values` at zero.
  [[nodiscard]] FREENORM_HOST_DEVICE GradientSums corrected(float count, float rstd,
                                                            float eps) const {
    const float mean = divide_by_count(normalized.values, count);
    // Exact rows give `count`. The square of the mean is too small to matter.
    const float measured = fmaf(eps * rstd * rstd, count, normalized.squares);
    const float products = fmaf(-mean, gradient.values, gradient.products) *
                           divide_by_count(count, fmaxf(measured, 0.5F));
    return {fmaf(-mean, products, gradient.values), products};
  }
};

FREENORM_HOST_DEVICE SegmentSums merge(SegmentSums a, SegmentSums b) {
  return {merge(a.gradient, b.gradient), merge(a.normalized, b.normalized)};
}

}  // namespace freenorm::detail
