// A norm's arguments, lowered for kernels.
#pragma once

#include "freenorm/norm.h"

namespace freenorm::detail {

struct NormParams {
  ConstVector weight;  // `weight` and `bias` have size zero when absent.
  ConstVector bias;
  float gain_offset;  // The gain is gain_offset plus the weight, if there is one.
  float eps;
  bool subtracts_mean;
};

inline NormParams lower(const Norm& norm) {
  return {.weight = norm.weight.value_or(ConstVector{}),
          .bias = norm.bias.value_or(ConstVector{}),
          .gain_offset = norm.zero_centered || !norm.weight ? 1.0F : 0.0F,
          .eps = norm.eps,
          .subtracts_mean = norm.kind == NormKind::kLayer};
}

}  // namespace freenorm::detail
