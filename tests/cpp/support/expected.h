// What a result should be, and how far roundings may take it from that.
#pragma once

#include <cmath>

#include "freenorm/views.h"

namespace freenorm {

// A few dozen roundings in fp32.
inline constexpr double kFp32Error = 4e-6;

// The largest relative error of one rounding.
constexpr double rounding_of(DType dtype) {
  return dtype == DType::kBFloat16 ? 0x1p-8 : dtype == DType::kFloat16 ? 0x1p-11 : 0x1p-24;
}

// The relative error of a product on the unfused path, which in bf16 is rounded as PyTorch's is.
constexpr double unfused_rounding_of(DType dtype) {
  return dtype == DType::kBFloat16 ? rounding_of(dtype) : 0;
}

// An exact value, and how far from it the result may be before it is rounded to its dtype.
struct Expected {
  double value = 0;
  double slack = 0;

  void operator+=(Expected term) {
    value += term.value;
    slack += term.slack + kFp32Error * std::abs(term.value);
  }
};

// Even a NaN will do.
inline constexpr Expected kAnything{0, INFINITY};

}  // namespace freenorm
