// Conversions between fp32 and the types that tensors are stored in.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "device/portable.h"
#include "freenorm/views.h"

namespace freenorm::detail {

using BFloat16 = __nv_bfloat16;
using Float16 = __half;

// The C++ type of a kernel's operands. A dtype that has none fails to compile.
template <DType kDType>
  requires(kDType == DType::kBFloat16 || kDType == DType::kFloat16)
using ElementOf = std::conditional_t<kDType == DType::kBFloat16, BFloat16, Float16>;

// The element types that pack two to a register. Code that chooses between bf16 and fp16 asserts
// this first, so that a new type fails to compile and is not taken for one of them.
template <class Element>
inline constexpr bool kIs16BitFloat =
    std::is_same_v<Element, BFloat16> || std::is_same_v<Element, Float16>;

template <class Element>
  requires kIs16BitFloat<Element>
inline constexpr DType kDTypeOf =
    std::is_same_v<Element, BFloat16> ? DType::kBFloat16 : DType::kFloat16;

// Rounds two values into one register, the first in the low half.
template <class Element>
FREENORM_DEVICE std::uint32_t pack(float2 pair) {
  static_assert(kIs16BitFloat<Element>);
  if constexpr (std::is_same_v<Element, BFloat16>) {
    const __nv_bfloat162 rounded = __float22bfloat162_rn(pair);
    return reinterpret_cast<const std::uint32_t&>(rounded);
  } else {
    const __half2 rounded = __float22half2_rn(pair);
    return reinterpret_cast<const std::uint32_t&>(rounded);
  }
}

template <class Element>
FREENORM_DEVICE float2 unpack(std::uint32_t bits) {
  static_assert(kIs16BitFloat<Element>);
  if constexpr (std::is_same_v<Element, BFloat16>) {
    return {__uint_as_float(bits << 16), __uint_as_float(bits & 0xFFFF0000U)};
  } else {
    return __half22float2(reinterpret_cast<const __half2&>(bits));
  }
}

template <class Element>
  requires kIs16BitFloat<Element>
using PairOf = std::conditional_t<std::is_same_v<Element, BFloat16>, __nv_bfloat162, __half2>;

// add_packed and multiply_packed work on two packed pairs, elementwise, and round the results.
template <class Element>
FREENORM_DEVICE std::uint32_t add_packed(std::uint32_t a, std::uint32_t b) {
  using Pair = PairOf<Element>;
  const Pair sum = __hadd2(reinterpret_cast<const Pair&>(a), reinterpret_cast<const Pair&>(b));
  return reinterpret_cast<const std::uint32_t&>(sum);
}

template <class Element>
FREENORM_DEVICE std::uint32_t multiply_packed(std::uint32_t a, std::uint32_t b) {
  using Pair = PairOf<Element>;
  const Pair product = __hmul2(reinterpret_cast<const Pair&>(a), reinterpret_cast<const Pair&>(b));
  return reinterpret_cast<const std::uint32_t&>(product);
}

// The dtypes that with_element has a branch for. Its last branch would take any other for fp32, so
// a new member of DType must fail to compile here.
#pragma GCC diagnostic push
#pragma GCC diagnostic error "-Wswitch"
constexpr bool has_element_type(DType dtype) {
  switch (dtype) {
    case DType::kBFloat16:
    case DType::kFloat16:
    case DType::kFloat32:
      return true;
  }
  return false;
}
#pragma GCC diagnostic pop
static_assert(has_element_type(DType::kFloat32));

// Calls `function` with a value of the C++ type for `dtype`.
template <class Function>
FREENORM_DEVICE void with_element(DType dtype, Function function) {
  if (dtype == DType::kBFloat16) {
    function(BFloat16{});
  } else if (dtype == DType::kFloat16) {
    function(Float16{});
  } else {
    function(float{});
  }
}

// Returns element `index`, or `fallback` past the end. An absent vector has size zero.
FREENORM_DEVICE float element_or(const ConstVector& vector, int index, float fallback) {
  float value = fallback;
  if (index < vector.size) {
    with_element(vector.dtype, [&]<class Element>(Element) {
      value = static_cast<float>(static_cast<const Element*>(vector.data)[index]);
    });
  }
  return value;
}

// Applies `function` to each member of a struct of floats.
template <class Floats, class Function>
FREENORM_DEVICE Floats map_floats(Floats floats, Function function) {
  float members[sizeof floats / sizeof(float)];
  std::memcpy(members, &floats, sizeof floats);
#pragma unroll
  for (float& member : members) {
    member = function(member);
  }
  std::memcpy(&floats, members, sizeof floats);
  return floats;
}

FREENORM_DEVICE void operator+=(float2& a, float2 b) { a = {a.x + b.x, a.y + b.y}; }

}  // namespace freenorm::detail
