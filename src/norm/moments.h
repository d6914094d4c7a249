// The statistics of part of a row, and how parts merge.
#pragma once

#include <cmath>

#include "device/portable.h"

namespace freenorm::detail {

// `m2` is the sum of squared distances from `mean`. RMSNorm keeps `mean` at zero, and then shares
// all the arithmetic below with LayerNorm.
struct Moments {
  float count = 0;
  float mean = 0;
  float m2 = 0;
};

// value / count, for a count of at least 1. On the device, `/` may call a subroutine, and a call
// makes ptxas serialise the wgmma around it. One Newton step makes exact quotients exact.
FREENORM_HOST_DEVICE float divide_by_count(float value, float count) {
#ifdef __CUDA_ARCH__
  const float reciprocal = __fdividef(1.0F, count);
#else
  const float reciprocal = 1.0F / count;
#endif
  const float estimate = value * reciprocal;
  return fmaf(fmaf(-estimate, count, value), reciprocal, estimate);
}

// Finds the moments from the sums of `value - pivot` and of its square. They are accurate if the
// pivot is within a standard deviation or so of the mean.
FREENORM_HOST_DEVICE Moments moments_around(float pivot, float count, float sum, float squares) {
  const float offset = divide_by_count(sum, count);
  const float m2 = fmaf(-offset, sum, squares);
  return {count, pivot + offset, m2 < 0 ? 0 : m2};  // Unlike fmaxf, this keeps a NaN.
}

// The pairwise update of Chan, Golub and LeVeque. It only ever adds to m2, so a large mean cancels
// nothing. Either part may be empty.
FREENORM_HOST_DEVICE Moments merge(Moments a, Moments b) {
  const float count = a.count + b.count;
  const float share = divide_by_count(b.count, fmaxf(count, 1.0F));
  const float gap = b.mean - a.mean;
  return {count, fmaf(gap, share, a.mean), fmaf(gap * share, gap * a.count, a.m2 + b.m2)};
}

FREENORM_HOST_DEVICE float rstd(Moments row, float eps) {
  const float variance = divide_by_count(row.m2, row.count) + eps;
#ifdef __CUDA_ARCH__
  return rsqrtf(variance);
#else
  return 1.0F / std::sqrt(variance);
#endif
}

// Normalizes a value as `(value - mean) * rstd`.
struct alignas(8) RowScaling {
  float mean;
  float rstd;
};

// Zero for a constant row, and otherwise one. Where LayerNorm is applied to a product, as
// `(product - mean * sum) * rstd`, such a row must give zero and not that difference's rounding.
FREENORM_HOST_DEVICE float varies(Moments row) { return row.m2 == 0 ? 0 : 1; }

}  // namespace freenorm::detail
