// Unpacking for kernels that are bound by their instructions.
#pragma once

#include "warp/fragment.cuh"

namespace freenorm::detail {

// The factor is hidden from the compiler, which would turn a product with a known 2^16 back into a
// shift.
static __constant__ std::uint32_t half_word_factor = 1 << 16;

// Returns the same bits as `unpack`. Shifts share a half-rate pipe with masks and conversions,
// which is the busiest in attention. So bf16's low halves are multiplied instead. The GEMMs gain
// nothing by it.
template <class Element, int kColumns>
FREENORM_DEVICE Accumulator<kColumns> widen(PackedFragment<kColumns> packed) {
  Accumulator<kColumns> tile = unpack<Element>(packed);
  if constexpr (std::is_same_v<Element, BFloat16>) {
    tile.for_each([&](float2& pair, int group, int half) {
      pair.x = __uint_as_float(packed.pairs[group][half] * half_word_factor);
    });
  }
  return tile;
}

}  // namespace freenorm::detail
