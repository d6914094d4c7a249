// A chunk is eight adjacent elements: in 16 bits, what a thread moves in one access.
#pragma once

#include "device/element.cuh"

namespace freenorm::detail {

inline constexpr int kChunkElements = 8;

using WideChunk = float[kChunkElements];

// Calls `function(index)` with constant indices.
template <class Function>
FREENORM_DEVICE void for_each_element(Function function) {
#pragma unroll
  for (int i = 0; i < kChunkElements; ++i) {
    function(i);
  }
}

template <class Element>
struct Chunk {
  uint4 bits;

  FREENORM_DEVICE void unpack_to(WideChunk& values) const {
    const std::uint32_t pairs[] = {bits.x, bits.y, bits.z, bits.w};
#pragma unroll
    for (int i = 0; i < kChunkElements; i += 2) {
      const float2 pair = unpack<Element>(pairs[i / 2]);
      values[i] = pair.x;
      values[i + 1] = pair.y;
    }
  }

  static FREENORM_DEVICE Chunk rounding(const WideChunk& values) {
    const auto pair = [&](int i) { return pack<Element>(float2{values[i], values[i + 1]}); };
    return {{pair(0), pair(2), pair(4), pair(6)}};
  }
};

FREENORM_DEVICE void read_chunk(const float* aligned, WideChunk& values) {
  const float4 low = reinterpret_cast<const float4*>(aligned)[0];
  const float4 high = reinterpret_cast<const float4*>(aligned)[1];
  const WideChunk both = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
  for_each_element([&](int i) { values[i] = both[i]; });
}

template <class Element>
FREENORM_DEVICE void write_chunk(Element* aligned, const WideChunk& values) {
  if constexpr (sizeof(Element) == 2) {
    *reinterpret_cast<uint4*>(aligned) = Chunk<Element>::rounding(values).bits;
  } else {
    static_assert(std::is_same_v<Element, float>);
    reinterpret_cast<float4*>(aligned)[0] = {values[0], values[1], values[2], values[3]};
    reinterpret_cast<float4*>(aligned)[1] = {values[4], values[5], values[6], values[7]};
  }
}

// Reads from element `first` on, which is 16-byte aligned. An absent vector gives zeros.
FREENORM_DEVICE void read_chunk(const ConstVector& vector, int first, WideChunk& values) {
  if (vector.data == nullptr) {
    Chunk<BFloat16>{}.unpack_to(values);
    return;
  }
  with_element(vector.dtype, [&]<class Element>(Element) {
    const Element* source = static_cast<const Element*>(vector.data) + first;
    if constexpr (sizeof(Element) == 2) {
      Chunk<Element>{*reinterpret_cast<const uint4*>(source)}.unpack_to(values);
    } else {
      read_chunk(source, values);
    }
  });
}

}  // namespace freenorm::detail
