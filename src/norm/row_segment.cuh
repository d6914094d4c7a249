// One thread's share of a stretch of one row, in fp32 registers.
#pragma once

#include "device/element.cuh"

namespace freenorm::detail {

// The thread has kChunks chunks of kWidth adjacent columns, `step` columns apart. A chunk lies
// wholly inside the row or wholly past it, and is aligned to its size or to 16 bytes.
template <int kWidth, int kChunks>
class RowSegment {
 public:
  FREENORM_DEVICE RowSegment(std::int64_t row, int first_column, int step, int columns)
      : row_(row), first_column_(first_column), step_(step), columns_(columns) {}

  // Sets `value = combine(value, element)`, unless the operand is absent.
  template <class Combine>
  FREENORM_DEVICE void read(const ConstMatrix& operand, Combine combine) {
    read(operand.data, operand.dtype, row_ * operand.row_stride, combine);
  }

  template <class Combine>
  FREENORM_DEVICE void read(const ConstVector& operand, Combine combine) {
    read(operand.data, operand.dtype, 0, combine);
  }

  FREENORM_DEVICE void write(const Matrix& operand) {
    if (operand.data == nullptr) {
      return;
    }
    with_element(operand.dtype, [&]<class Element>(Element) {
      Element* row = static_cast<Element*>(operand.data) + row_ * operand.row_stride;
      for_each_chunk([&](int chunk, int column) {
        Stored<Element> rounded;
#pragma unroll
        for (int i = 0; i < kWidth; ++i) {
          rounded.elements[i] = static_cast<Element>(values_[chunk][i]);
        }
        *reinterpret_cast<Stored<Element>*>(row + column) = rounded;
      });
    });
  }

  template <class Function>
  FREENORM_DEVICE void for_each(Function function) {
    for_each_chunk([&](int chunk, int) {
#pragma unroll
      for (float& value : values_[chunk]) {
        function(value);
      }
    });
  }

 private:
  template <class Element>
  struct alignas(kWidth == 1 ? sizeof(Element) : 16) Stored {
    Element elements[kWidth];
  };

  template <class Function>
  FREENORM_DEVICE void for_each_chunk(Function function) {
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      if (const int column = first_column_ + chunk * step_; column < columns_) {
        function(chunk, column);
      }
    }
  }

  template <class Combine>
  FREENORM_DEVICE void read(const void* data, DType dtype, std::int64_t offset, Combine combine) {
    if (data == nullptr) {
      return;
    }
    with_element(dtype, [&]<class Element>(Element) {
      const Element* row = static_cast<const Element*>(data) + offset;
      // All loads start before any is used.
      Stored<Element> loaded[kChunks] = {};
      for_each_chunk([&](int chunk, int column) {
        loaded[chunk] = *reinterpret_cast<const Stored<Element>*>(row + column);
      });
#pragma unroll
      for (int i = 0; i < kChunks * kWidth; ++i) {
        float& value = values_[i / kWidth][i % kWidth];
        value = combine(value, static_cast<float>(loaded[i / kWidth].elements[i % kWidth]));
      }
    });
  }

  std::int64_t row_;
  int first_column_;
  int step_;
  int columns_;
  float values_[kChunks][kWidth] = {};
};

}  // namespace freenorm::detail
