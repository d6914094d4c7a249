// The sums from which a row gets its moments in one pass.
#pragma once

#include "norm/moments.h"

namespace freenorm::detail {

struct Sums {
  float values = 0;
  float squares = 0;

  FREENORM_HOST_DEVICE void add(float value) {
    values += value;
    squares = fmaf(value, value, squares);
  }
};

FREENORM_HOST_DEVICE Sums merge(Sums a, Sums b) {
  return {a.values + b.values, a.squares + b.squares};
}

// Whether the mean is over four standard deviations, or is NaN.
FREENORM_HOST_DEVICE bool has_large_mean(Sums sums, float count) {
  return !(17 * divide_by_count(sums.values, count) * sums.values <= 16 * sums.squares);
}

// Returns a row's pivot. Subtracting a pivot is a quarter of the work, so most rows go without.
// Their first values decide: if their mean is large, it becomes the pivot. Later values cannot be
// far from the pivot unless the whole row's variance is large too, which bounds what can cancel.
FREENORM_HOST_DEVICE float pivot_for(Sums first, float count) {
  return has_large_mean(first, count) ? divide_by_count(first.values, count) : 0;
}

}  // namespace freenorm::detail
