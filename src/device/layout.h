// Questions about how a tensor lies in memory. The stride of a dimension of size 1 never matters.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <type_traits>

#include "device/portable.h"
#include "freenorm/attention.h"

namespace freenorm::detail {

// The alignment that vector loads and tensor maps need of every row's address.
inline constexpr int kRowAlignment = 16;

// Whether each row is contiguous, and rows do not overlap.
constexpr bool is_row_major(const ConstMatrix& matrix) {
  return matrix.rows == 0 || matrix.columns == 0 ||
         ((matrix.columns == 1 || matrix.column_stride == 1) &&
          (matrix.rows == 1 || matrix.row_stride >= matrix.columns));
}

// The matrix or its transpose, whichever is row-major.
constexpr ConstMatrix as_stored(const ConstMatrix& matrix) {
  return is_row_major(matrix) ? matrix : matrix.transposed();
}

// The bytes from one row to the next. A single row gets a pitch that suits every reader.
constexpr std::int64_t pitch(const ConstMatrix& matrix) {
  const std::int64_t element = size_of(matrix.dtype);
  return matrix.rows > 1 ? matrix.row_stride * element
                         : round_up<std::int64_t>(matrix.columns * element, kRowAlignment);
}

// A matrix for a temporary, which takes `round_up(columns, 8)` elements a row.
constexpr Matrix with_aligned_rows(void* data, DType dtype, std::int64_t rows,
                                   std::int64_t columns) {
  return {data, dtype, rows, columns, round_up<std::int64_t>(columns, 8)};
}

// Returns `count` rows from row `first` on. An absent matrix, with null data, stays absent.
template <class Void>
BasicMatrix<Void> rows_of(BasicMatrix<Void> matrix, std::int64_t first, std::int64_t count) {
  using Byte = std::conditional_t<std::is_const_v<Void>, const std::byte, std::byte>;
  if (matrix.data != nullptr) {
    matrix.data =
        static_cast<Byte*>(matrix.data) + first * matrix.row_stride * size_of(matrix.dtype);
    matrix.rows = count;
  }
  return matrix;
}

FREENORM_HOST_DEVICE ConstVector row_as_vector(const ConstMatrix& matrix, std::int64_t row) {
  const std::int64_t bytes = row * matrix.row_stride * size_of(matrix.dtype);
  return {static_cast<const std::byte*>(matrix.data) + bytes, matrix.dtype, matrix.columns};
}

// Views a vector as a matrix of one row.
constexpr ConstMatrix as_row(const ConstVector& vector) {
  return {vector.data, vector.dtype, 1, vector.size};
}

// The data of an fp32 vector from element `first` on, or null if it is absent.
inline float* floats_of(const std::optional<Vector>& vector, std::int64_t first = 0) {
  return vector ? static_cast<float*>(vector->data) + first : nullptr;
}

inline const float* floats_of(const std::optional<ConstVector>& vector) {
  return vector ? static_cast<const float*>(vector->data) : nullptr;
}

inline bool is_aligned(const void* data, std::uintptr_t alignment) {
  return reinterpret_cast<std::uintptr_t>(data) % alignment == 0;
}

// cuBLASLt 13.0 faults on rows that are 2 GiB apart. The bound on the padding keeps a whole tile of
// rows within 32-bit offsets, unless the rows themselves are that long.
inline constexpr std::int64_t kCublasPitchLimit = std::int64_t{1} << 31;
inline constexpr std::int64_t kMaxCublasPadding = std::int64_t{1} << 22;

constexpr bool has_little_padding(const ConstMatrix& matrix) {
  return pitch(matrix) - matrix.columns * size_of(matrix.dtype) <= kMaxCublasPadding;
}

constexpr bool suits_cublas(const ConstMatrix& matrix) {
  return has_little_padding(matrix) && (matrix.rows <= 1 || pitch(matrix) < kCublasPitchLimit);
}

inline bool is_aligned(const ConstVector& vector) { return is_aligned(vector.data, kRowAlignment); }

inline bool has_aligned_rows(const ConstMatrix& matrix) {
  return is_aligned(matrix.data, kRowAlignment) && pitch(matrix) % kRowAlignment == 0;
}

inline bool suits_chunks(const ConstVector& vector) { return is_aligned(vector); }
inline bool suits_chunks(const ConstMatrix& matrix) { return has_aligned_rows(matrix); }

template <class View>
bool suits_chunks(const std::optional<View>& view) {
  return !view || suits_chunks(*view);
}

// Whether threads can move all the operands, which are `columns` wide, eight elements at a time.
template <class... Operands>
bool allows_chunks(std::int64_t columns, const Operands&... operands) {
  return columns % 8 == 0 && (suits_chunks(operands) && ...);
}

inline constexpr std::int64_t kPitchLimit = std::int64_t{1} << 40;  // The limit of a tensor map.

inline bool suits_tensor_map(const ConstMatrix& matrix) {
  return is_row_major(matrix) && has_aligned_rows(matrix) && pitch(matrix) < kPitchLimit;
}

// The bytes from one token, one head and one entry of the batch to the next.
constexpr std::array<std::int64_t, 3> pitches(const ConstHeads& view) {
  const auto of = [&](std::int64_t extent, std::int64_t stride) {
    return extent > 1 ? stride * size_of(view.dtype) : kRowAlignment;
  };
  return {of(view.tokens, view.token_stride), of(view.heads, view.head_stride),
          of(view.batch, view.batch_stride)};
}

constexpr bool is_matrix(const ConstHeads& view) {
  return (view.heads == 1 || view.head_stride == view.head_size) &&
         (view.batch <= 1 || view.tokens <= 1 ||
          view.batch_stride == view.tokens * view.token_stride);
}

// Views the heads as a matrix with a row for each token.
template <class Void>
constexpr BasicMatrix<Void> as_matrix(const BasicHeads<Void>& view) {
  return {view.data, view.dtype, view.batch * view.tokens, view.heads * view.head_size,
          view.tokens > 1 ? view.token_stride : view.batch_stride};
}

inline bool suits_tensor_map(const ConstHeads& view) {
  return is_aligned(view.data, kRowAlignment) &&
         std::ranges::all_of(pitches(view), [](std::int64_t each) {
           return each % kRowAlignment == 0 && each < kPitchLimit;
         });
}

}  // namespace freenorm::detail
