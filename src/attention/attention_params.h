// What the attention kernels need to know of a call.
#pragma once

#include <cuda.h>

#include "attention/attention_shape.h"
#include "attention/schedule.h"
#include "freenorm/attention.h"
#include "norm/mailbox.h"
#include "norm/norm_params.h"

namespace freenorm::detail {

// A result that is shaped like q. The copy engine clips a box at the end of a tensor, but not at
// that of a packed sequence, whose last rows are therefore stored one by one.
struct TokenMaps {
  CUtensorMap panels;
  CUtensorMap rows;
};

// One value for each token. Null where there is none.
template <class Float>
struct TokenStatistics {
  Float* pre_mean;
  Float* pre_rstd;
  Float* post_rstd;
};

// The block, as both passes see it.
struct AttentionParams {
  CUtensorMap q;  // In boxes, like the next two.
  CUtensorMap k;
  CUtensorMap v;
  AttentionSchedule schedule;
  ExchangeParams exchange;
  NormParams pre_norm;
  NormParams post_norm;
  int heads;
  float scale;
  Activation activation;
  bool has_pre_norm;
  bool has_post_norm;
  bool inner_residual;
  bool outer_residual;
};

struct AttentionForwardParams {
  TokenMaps output;
  TokenMaps normalized;
  Heads padded;  // The output, for the rows that no sequence has.
  TokenStatistics<float> statistics;
  bool stores_normalized;
};

// What the host needs to launch one. Its arguments are AttentionParams and those of its pass.
struct AttentionKernel {
  const void* function;
  int threads;
  int shared_bytes;
};

AttentionKernel attention_forward_kernel(DType dtype);

}  // namespace freenorm::detail
