// Valid arguments of normalize_backward with a block's options, in the dtypes of autocast.
#pragma once

#include "../host/imagined_operands.h"
#include "freenorm/backward.h"

namespace freenorm::detail {

// A block with dropout, and with adaLN's gate, gain and bias.
inline NormalizeBackwardArguments block_backward_arguments(std::int64_t samples,
                                                           std::int64_t sample_rows,
                                                           std::int64_t n) {
  static constexpr std::uint64_t kSeed = 0;
  const std::int64_t m = samples * sample_rows;
  return {.grad_output = matrix(m, n),
          .x = matrix(m, n),
          .is_normalized = true,
          .rstd = vector(m, DType::kFloat32),
          .grad_sum = matrix(m, n, DType::kFloat32),
          .grad_input = matrix(m, n, DType::kFloat32),
          .grad_bias = vector(n, DType::kFloat32),
          .sample_affine = {.weight = matrix(samples, n)},
          .grad_sample_weight = matrix(samples, n),
          .grad_sample_bias = matrix(samples, n),
          .branch = {.branch = {.dropout = {0.1F, &kSeed}, .scale = matrix(samples, n)},
                     .rows = matrix(m, n),
                     .grad_term = matrix(m, n),
                     .grad_scale = matrix(samples, n)}};
}

inline void add_branch_norm(NormalizeBackwardArguments& arguments) {
  const ConstMatrix& shape = arguments.grad_output;
  const Vector parameter = vector(shape.columns, DType::kFloat32);
  arguments.branch.branch.norm = Norm{.weight = parameter, .bias = parameter};
  arguments.branch.rstd = vector(shape.rows, DType::kFloat32);
  arguments.branch.grad_norm_weight = arguments.branch.grad_norm_bias = parameter;
}

}  // namespace freenorm::detail
