// One head's share of the block's two norms, which span all the heads of a token.
#pragma once

#include "attention/attention_params.h"
#include "hopper/column_vector.cuh"
#include "norm/fragment_norm.cuh"
#include "norm/row_exchange.cuh"

namespace freenorm::detail {

using HeadExchange = RowExchange<kAttentionMailboxRows, kHeadSize, 2>;

struct HeadNormStorage {
  Mailbox<kAttentionMailboxRows> mailbox;
  ColumnVector<kHeadSize> pre_gain;
  ColumnVector<kHeadSize> pre_bias;
  ColumnVector<kHeadSize> post_gain;

  // For the first three warps, or more.
  FREENORM_DEVICE void load(const AttentionParams& params, int head, int warp) {
    if (warp < 3) {
      const NormParams& norm = warp == 2 ? params.post_norm : params.pre_norm;
      const bool is_bias = warp == 1;
      (is_bias     ? pre_bias
       : warp == 0 ? pre_gain
                   : post_gain)
          .load(is_bias ? norm.bias : norm.weight, head * kHeadSize,
                is_bias ? 0 : norm.gain_offset);
    }
  }

  FREENORM_DEVICE void apply_pre_affine(Strip& strip, int first_group) const {
    pre_gain.scale(strip, first_group);
    pre_bias.add_to(strip, first_group);
  }
};

// The moments of a token, from those that this head has sent. Heads are equally wide, so any one's
// mean is near enough to the token's to sum around, which is cheaper than merging in pairs.
FREENORM_DEVICE Moments receive_moments(HeadExchange& exchange, Moments own, float columns) {
  const Sums sums = exchange.receive(Sums{0, own.m2}, [&](Sums total, float width, Payload head) {
    const float gap = head.first - own.mean;
    return Sums{fmaf(width, gap, total.values),
                fmaf(width * gap, gap, total.squares + head.second)};
  });
  return moments_around(own.mean, columns, sums.values, sums.squares);
}

}  // namespace freenorm::detail
