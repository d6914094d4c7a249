// A LayerNorm in two parts, for the kernels that normalize x ahead of folded weights.
//
// In those kernels, no gain or bias comes between the norm and the rounding. So equal values would
// all round the same way, and a bias could not cancel a large value before it is rounded.
#pragma once

#include "norm/held_part.h"
#include "norm/moments.h"

namespace freenorm::detail {

struct SplitNorm {
  // The part that is applied to x. It scales by a power of two, and shifts by a coarsely rounded
  // mean, which for most rows is zero. So a 16-bit x seldom needs rounding again.
  RowScaling coarse;
  // The part that is applied to the product, as on the lazy path. Its mean is below 1/16, so little
  // can cancel.
  RowScaling rest;
};

FREENORM_HOST_DEVICE SplitNorm split_norm(Moments row, float eps) {
  // The shift's unit, in standard deviations or up to twice that.
  constexpr float kQuantum = 0x1p-4F;
  const float whole_rstd = rstd(row, eps);
  const int exponent = exponent_above(whole_rstd) - 1;
  const float scale = power_of_two(exponent);
  const float inverse = power_of_two(-exponent);
  const float shift = truncf(row.mean * scale * (1 / kQuantum)) * kQuantum;
  return {{shift * inverse, scale}, {row.mean * scale - shift, whole_rstd * inverse * varies(row)}};
}

}  // namespace freenorm::detail
