// What the attention kernels need to know of a call.
#pragma once

#include <cuda.h>

#include "freenorm/attention.h"
#include "norm/mailbox.h"
#include "norm/norm_params.h"

namespace freenorm::detail {

// One value for each token. Null where there is none.
template <class Float>
struct TokenStatistics {
  Float* pre_mean;
  Float* pre_rstd;
  Float* post_rstd;
};

// Each tile tests them, and one word stays in a register.
struct NormOptions {
  std::uint32_t has_pre_norm : 1;
  std::uint32_t subtracts_mean : 1;
  std::uint32_t has_pre_affine : 1;
  std::uint32_t has_post_norm : 1;
  std::uint32_t has_post_gain : 1;
  std::uint32_t inner_residual : 1;
  std::uint32_t outer_residual : 1;
};

// The block, as every kernel sees it.
struct AttentionParams {
  CUtensorMap q;  // In boxes, like the next two.
  CUtensorMap k;
  CUtensorMap v;
  ExchangeParams exchange;
  NormParams pre_norm;
  NormParams post_norm;
  int heads;
  float columns;  // Of all heads.
  float scale;
  Activation activation;
  NormOptions options;
};

struct AttentionForwardParams {
  Heads output;
  Heads normalized;  // With null data if it is not wanted.
  TokenStatistics<float> statistics;
  bool saves_statistics;  // Any of them.
};

// What the host needs to launch one. Its arguments are the block's parameters, and then its pass's.
struct AttentionKernel {
  const void* function;
  int threads;
  int shared_bytes;
};

}  // namespace freenorm::detail
