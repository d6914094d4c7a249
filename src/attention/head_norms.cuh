// One head's share of the parameters of the pre-norm and the post-norm, which span all the heads of
// a token.
#pragma once

#include "attention/attention_params.h"
#include "hopper/column_vector.cuh"

namespace freenorm::detail {

template <int kSize>
struct HeadNormStorage {
  ColumnVector<kSize> pre_gain;
  ColumnVector<kSize> pre_bias;
  ColumnVector<kSize> post_gain;

  // At least the CTA's first three warps must call this. Each loads one vector.
  FREENORM_DEVICE void load(const AttentionParams& params, int head, int warp) {
    if (warp < 3) {
      const NormParams& norm = warp == 2 ? params.post_norm : params.pre_norm;
      const bool is_bias = warp == 1;
      (is_bias     ? pre_bias
       : warp == 0 ? pre_gain
                   : post_gain)
          .load(is_bias ? norm.bias : norm.weight, head * kSize, is_bias ? 0 : norm.gain_offset);
    }
  }

  FREENORM_DEVICE void apply_pre_affine(Strip& strip, int first_group) const {
    pre_gain.scale(strip, first_group);
    pre_bias.add_to(strip, first_group);
  }
};

}  // namespace freenorm::detail
