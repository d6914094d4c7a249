// Turns the kind of a call into the template arguments of its kernel.
#pragma once

#include "attention/long_keys/params.h"
#include "device/element.cuh"

namespace freenorm::detail {

// Returns `kernel.operator()<Element, kSize, kSoftmax>()`.
template <class Kernel>
AttentionKernel with_kind(LongKeysKind kind, Kernel kernel) {
  const auto of_shape = [&]<class Element, int kSize>() {
    return kind.softmax ? kernel.template operator()<Element, kSize, true>()
                        : kernel.template operator()<Element, kSize, false>();
  };
  const auto of_element = [&]<class Element>() {
    return kind.head_size == kSmallHead ? of_shape.template operator()<Element, kSmallHead>()
                                        : of_shape.template operator()<Element, kLargeHead>();
  };
  return kind.dtype == DType::kBFloat16 ? of_element.template operator()<BFloat16>()
                                        : of_element.template operator()<Float16>();
}

}  // namespace freenorm::detail
