// How an instance of a streaming kernel reaches its matrices.
#pragma once

#include <cstdint>
#include <type_traits>

#include "device/portable.h"
#include "freenorm/views.h"

namespace freenorm::detail {

// Branching on dtypes would take more of a thread's time than the arithmetic. So the usual case,
// where every matrix has the same 16-bit dtype, has instances of its own.
enum class Access : std::uint8_t { kElements, kChunks, kBFloat16Chunks, kFloat16Chunks };

constexpr int width_of(Access access) { return access == Access::kElements ? 1 : 8; }

// Chooses the access for these matrices. Any of them may be absent, with null data.
template <class... Matrices>
Access access_for(bool in_chunks, const Matrices&... matrices) {
  const auto all_are = [&](DType dtype) {
    return ((matrices.data == nullptr || matrices.dtype == dtype) && ...);
  };
  return !in_chunks                  ? Access::kElements
         : all_are(DType::kBFloat16) ? Access::kBFloat16Chunks
         : all_are(DType::kFloat16)  ? Access::kFloat16Chunks
                                     : Access::kChunks;
}

// Returns `function(constant)`, where the constant's `value` is `access`.
template <class Function>
auto with_access(Access access, Function function) {
  using enum Access;
  return access == kElements         ? function(std::integral_constant<Access, kElements>{})
         : access == kChunks         ? function(std::integral_constant<Access, kChunks>{})
         : access == kBFloat16Chunks ? function(std::integral_constant<Access, kBFloat16Chunks>{})
                                     : function(std::integral_constant<Access, kFloat16Chunks>{});
}

// Returns `dtype`, as a constant if the instance knows it.
template <Access kAccess>
FREENORM_HOST_DEVICE DType dtype_under(DType dtype) {
  return kAccess == Access::kBFloat16Chunks  ? DType::kBFloat16
         : kAccess == Access::kFloat16Chunks ? DType::kFloat16
                                             : dtype;
}

}  // namespace freenorm::detail
