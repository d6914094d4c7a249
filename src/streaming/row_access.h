// How an instance of a streaming kernel reaches its matrices.
#pragma once

#include <cstdint>
#include <optional>

#include "device/layout.h"

namespace freenorm::detail {

// Branching on dtypes would take more of a thread's time than the arithmetic. So the usual case,
// where every matrix has the same 16-bit dtype, has instances of its own. row_piece.h says what
// ragged rows are.
enum class Access : std::uint8_t {
  kElements,
  kChunks,
  kBFloat16Chunks,
  kFloat16Chunks,
  kRagged,
  kBFloat16Ragged,
  kFloat16Ragged,
};

constexpr int width_of(Access access) { return access == Access::kElements ? 1 : 8; }

constexpr bool is_ragged(Access access) { return access >= Access::kRagged; }

// Returns `dtype`, or the dtype of every matrix if the instance knows that.
FREENORM_HOST_DEVICE constexpr DType dtype_under(Access access, DType dtype) {
  using enum Access;
  return access == kBFloat16Chunks || access == kBFloat16Ragged ? DType::kBFloat16
         : access == kFloat16Chunks || access == kFloat16Ragged ? DType::kFloat16
                                                                : dtype;
}

constexpr bool knows_dtype(Access access) {
  return dtype_under(access, DType::kFloat32) != DType::kFloat32;
}

inline bool suits_ragged(const ConstVector& vector) { return is_aligned(vector); }

inline bool suits_ragged(const ConstMatrix& matrix) {
  return is_aligned(matrix.data, kRowAlignment) &&
         (matrix.rows <= 1 || matrix.row_stride == matrix.columns);
}

template <class View>
bool suits_ragged(const std::optional<View>& view) {
  return !view || suits_ragged(*view);
}

// A narrower row has too few chunks to be worth the threads for its loose columns.
inline constexpr int kFewestRaggedColumns = 65;

// Chooses the access, for any dtypes, that suits the layout of all these matrices and vectors.
template <class... Operands>
Access access_for(std::int64_t columns, const Operands&... operands) {
  if (allows_chunks(columns, operands...)) {
    return Access::kChunks;
  }
  return columns >= kFewestRaggedColumns && (suits_ragged(operands) && ...) ? Access::kRagged
                                                                            : Access::kElements;
}

// Narrows `access` to the dtype that these matrices share, if it has an instance for that. Any of
// them may be absent, with null data.
template <class... Matrices>
Access with_shared_dtype(Access access, const Matrices&... matrices) {
  using enum Access;
  const auto all_are = [&](DType dtype) {
    return access != kElements && ((matrices.data == nullptr || matrices.dtype == dtype) && ...);
  };
  if (all_are(DType::kBFloat16)) {
    return is_ragged(access) ? kBFloat16Ragged : kBFloat16Chunks;
  }
  if (all_are(DType::kFloat16)) {
    return is_ragged(access) ? kFloat16Ragged : kFloat16Chunks;
  }
  return access;
}

}  // namespace freenorm::detail
