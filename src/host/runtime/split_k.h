// Into how many parts cuBLASLt may split the K of a product.
//
// In CUDA 13.0, each of S parts gets `K / S` terms, rounded down and then up to whole K-blocks.
// Where the second rounding adds nothing, no part has the last `K % S` terms. The rule is from pull
// request 2767 of facebookexperimental/triton.
#pragma once

#include <cstdint>
#include <initializer_list>

#include "device/portable.h"

namespace freenorm::detail {

inline constexpr std::int64_t kCublasBlockK = 64;

constexpr std::int64_t part_k(std::int64_t k, std::int64_t splits) {
  return round_up(k / splits, kCublasBlockK);
}

constexpr bool drops_terms(std::int64_t k, std::int64_t splits) {
  return splits > 1 && part_k(k, splits) * splits < k;
}

// The number of parts nearest to `splits` that sums every term, leaves no part empty, and
// `is_allowed`. That is 1 if there is no other.
template <class IsAllowed>
constexpr int nearest_whole_split(std::int64_t k, int splits, IsAllowed is_allowed) {
  for (int distance = 1; distance < splits; ++distance) {
    for (const int other : {splits - distance, splits + distance}) {
      const bool fills_last = part_k(k, other) * (other - 1) < k;
      if (other > 1 && !drops_terms(k, other) && fills_last && is_allowed(other)) {
        return other;
      }
    }
  }
  return 1;
}

}  // namespace freenorm::detail
