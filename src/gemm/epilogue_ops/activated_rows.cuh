// Applies an activation to a warp's rows in fp32.
#pragma once

#include "device/activation.h"
#include "warp/fragment.cuh"

namespace freenorm::detail {

template <int kColumns, class Function>
FREENORM_DEVICE Accumulator<kColumns> mapped(Accumulator<kColumns> values, Function function) {
  values.for_each([&](float2& pair, int, int) { pair = map_floats(pair, function); });
  return values;
}

// Called by a whole warp. `limit` is negative.
template <int kColumns>
FREENORM_DEVICE bool may_be_below(Accumulator<kColumns> values, float limit) {
  // As unsigned numbers, the floats that are most negative are largest. Those compare three at
  // once.
  unsigned most = 0;
  values.for_each([&](float2& pair, int, int) {
    most = __vimax3_u32(most, __float_as_uint(pair.x), __float_as_uint(pair.y));
  });
  return __any_sync(kWholeWarp, most > __float_as_uint(limit));
}

// Called by a whole warp. The results will be rounded to `Element`.
template <class Element, int kColumns, class Function>
FREENORM_DEVICE Accumulator<kColumns> activated(const Accumulator<kColumns>& values,
                                                Function function) {
  if constexpr (std::is_same_v<Function, Silu> && std::is_same_v<Element, BFloat16>) {
    // Down to here, the error of the hardware's tanh does not show in bf16. Each element takes its
    // form by its own value, and so does not depend on its neighbours.
    constexpr float kLeastForTanh = -8;
    const auto by_tanh = [](float x) { return fmaf(x / 2, quick_tanh(x / 2), x / 2); };
    if (__builtin_expect(may_be_below(values, kLeastForTanh), 0)) {
      return mapped(values, [&](float x) {
        const float forms[] = {function(x), by_tanh(x)};  // Or each element would get a branch.
        return x < kLeastForTanh ? forms[0] : forms[1];
      });
    }
    return mapped(values, by_tanh);
  } else {
    return mapped(values, function);
  }
}

}  // namespace freenorm::detail
