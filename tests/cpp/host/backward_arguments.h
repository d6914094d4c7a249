// Valid arguments of the two backward streaming kernels, with every operand present.
#pragma once

#include "freenorm/backward.h"
#include "imagined_operands.h"

namespace freenorm::detail {

inline NormalizeBackwardArguments normalize_backward_arguments(std::int64_t m, std::int64_t n) {
  return {.grad_output = matrix(m, n),
          .x = matrix(m, n, DType::kFloat32),
          .mean = vector(m, DType::kFloat32),
          .rstd = vector(m, DType::kFloat32),
          .norm = {.kind = NormKind::kLayer, .weight = vector(n)},
          .grad_sum = matrix(m, n, DType::kFloat32),
          .grad_input = matrix(m, n, DType::kFloat32),
          .grad_input_copy = matrix(m, n, DType::kFloat16),
          .grad_norm_weight = vector(n),
          .grad_norm_bias = vector(n, DType::kFloat32),
          .grad_bias = vector(n)};
}

inline FoldBackwardArguments fold_backward_arguments(std::int64_t k, std::int64_t n) {
  return {.norm = {.weight = vector(n), .bias = vector(n)},
          .weight = matrix(k, n),
          .grad_folded = matrix(k, n, DType::kFloat32),
          .grad_bias = vector(k, DType::kFloat32),
          .grad_weight = matrix(k, n),
          .grad_norm_weight = vector(n),
          .grad_norm_bias = vector(n, DType::kFloat32)};
}

}  // namespace freenorm::detail
