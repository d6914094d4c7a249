// What the attention kernels need to know of a call.
#pragma once

#include <cuda.h>

#include <array>

#include "device/portable.h"
#include "freenorm/attention.h"
#include "norm/mailbox.h"
#include "norm/norm_params.h"
#include "scheduler/work_queues.h"

namespace freenorm::detail {

// Each statistic has one value for each token, or is null if it is absent.
template <class Float>
struct TokenStatistics {
  Float* pre_mean;
  Float* pre_rstd;
  Float* post_rstd;
};

// The norms and residuals around the attention. Each tile tests these flags, so they share one
// word, which stays in a register.
struct NormOptions {
  std::uint32_t has_pre_norm : 1;
  std::uint32_t subtracts_mean : 1;
  std::uint32_t has_pre_affine : 1;
  std::uint32_t has_post_norm : 1;
  std::uint32_t has_post_gain : 1;
  std::uint32_t inner_residual : 1;
  std::uint32_t outer_residual : 1;

  // Both norms and both residuals, and no parameter.
  [[nodiscard]] FREENORM_HOST_DEVICE bool is_bare_block() const {
    return has_pre_norm && !has_pre_affine && has_post_norm && !has_post_gain && inner_residual &&
           outer_residual;
  }

  // The same options, which in a kernel for bare blocks the compiler knows.
  template <bool kIsBare>
  [[nodiscard]] FREENORM_HOST_DEVICE NormOptions known() const {
    return kIsBare ? NormOptions{.has_pre_norm = 1,
                                 .subtracts_mean = subtracts_mean,
                                 .has_pre_affine = 0,
                                 .has_post_norm = 1,
                                 .has_post_gain = 0,
                                 .inner_residual = 1,
                                 .outer_residual = 1}
                   : *this;
  }
};

// The parameters that every attention kernel takes.
struct AttentionParams {
  CUtensorMap q;  // The maps of q, k and v move one box at a time.
  CUtensorMap k;
  CUtensorMap v;
  WorkQueues queues;
  ExchangeParams exchange;
  NormParams pre_norm;
  NormParams post_norm;
  int heads;
  float columns;  // The columns of all heads together.
  float scale;
  Activation activation;
  NormOptions options;
};

struct AttentionForwardParams {
  Heads output;
  Heads normalized;  // Has null data if it is not wanted.
  TokenStatistics<float> statistics;
  bool saves_statistics;  // At least one of `statistics` is wanted.
};

inline constexpr std::array kEither{false, true};  // For find_instance.

// What the host needs to launch an attention kernel. The kernel takes two arguments: parameters
// that derive from AttentionParams, and those of its forward or backward pass.
struct AttentionKernel {
  const void* function;  // Null if this build has no such kernel.
  int threads;
  int shared_bytes;
};

}  // namespace freenorm::detail
