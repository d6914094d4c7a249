// The dtypes that Hopper's kernels are compiled for, and the search for a kernel's instance.
#pragma once

#include <array>
#include <cstddef>

#include "freenorm/views.h"

namespace freenorm::detail {

// The CMake option FREENORM_DTYPES may leave one out.
inline constexpr std::array kBuiltDTypes{
#ifndef FREENORM_WITHOUT_BF16
    DType::kBFloat16,
#endif
#ifndef FREENORM_WITHOUT_FP16
    DType::kFloat16,
#endif
};

// Instantiates `instance_of` for each of kValues, and returns `instance_of.operator()<value>()`.
// For a value that is not listed, it returns a null kernel, which no launcher accepts.
template <const auto& kValues, std::size_t kIndex = 0, class Value, class InstanceOf>
auto find_instance(Value value, InstanceOf instance_of) {
  constexpr Value kValue = kValues[kIndex];
  if (value == kValue) {
    return instance_of.template operator()<kValue>();
  }
  if constexpr (kIndex + 1 < kValues.size()) {
    return find_instance<kValues, kIndex + 1>(value, instance_of);
  } else {
    return decltype(instance_of.template operator()<kValue>()) {};
  }
}

}  // namespace freenorm::detail
