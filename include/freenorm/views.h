// Non-owning views of device memory, and the stream handle.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

struct CUstream_st;

namespace freenorm {

// The same type as cudaStream_t.
using Stream = CUstream_st*;

enum class DType : std::uint8_t { kBFloat16, kFloat16, kFloat32 };

constexpr int size_of(DType dtype) {
  switch (dtype) {
    case DType::kFloat32:
      return 4;
    case DType::kBFloat16:
    case DType::kFloat16:
      break;
  }
  return 2;
}

// Element (i, j) is `i * row_stride + j * column_stride` elements past `data`.
template <class Void>
struct BasicMatrix {
  Void* data = nullptr;
  DType dtype = DType::kBFloat16;
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  std::int64_t row_stride = columns;
  std::int64_t column_stride = 1;

  [[nodiscard]] constexpr BasicMatrix transposed() const {
    return {data, dtype, columns, rows, column_stride, row_stride};
  }
  template <class Const>
    requires std::is_same_v<Const, const Void>
  constexpr operator BasicMatrix<Const>() const {
    return {data, dtype, rows, columns, row_stride, column_stride};
  }
};

using Matrix = BasicMatrix<void>;
using ConstMatrix = BasicMatrix<const void>;

// A view of `size` adjacent elements.
struct ConstVector {
  const void* data = nullptr;
  DType dtype = DType::kBFloat16;
  std::int64_t size = 0;
};

struct Vector {
  void* data = nullptr;
  DType dtype = DType::kBFloat16;
  std::int64_t size = 0;

  constexpr operator ConstVector() const { return {data, dtype, size}; }
};

// Scratch memory that one call owns until it has finished on its stream. Its contents are
// irrelevant before the call and meaningless after it.
struct Workspace {
  static constexpr std::size_t kAlignment = 256;

  void* data = nullptr;
  std::size_t bytes = 0;
};

// No matrix may have more rows or columns than kMaxExtent, because tile coordinates are signed
// 32-bit numbers, and may overshoot the edge by a wave of tiles.
inline constexpr std::int64_t kMaxExtent = (std::int64_t{1} << 31) - (1 << 20);

}  // namespace freenorm
