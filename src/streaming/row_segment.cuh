// One thread's share of a segment of one row, in fp32 registers.
#pragma once

#include "device/chunk.cuh"
#include "streaming/row_access.h"

namespace freenorm::detail {

// The usual ways for an element that is read to join a value.
struct Replace {
  FREENORM_DEVICE float operator()(float, float element) const { return element; }
};
struct Add {
  FREENORM_DEVICE float operator()(float value, float element) const { return value + element; }
};
struct Multiply {
  FREENORM_DEVICE float operator()(float value, float element) const { return value * element; }
};

// The thread has kElements columns, in chunks of adjacent ones that are `chunk_stride` columns
// apart. A chunk lies wholly inside the row or wholly past it, and is aligned to its size or to 16
// bytes. Elements past the row read as zero.
template <Access kAccess, int kElements>
class RowSegment {
 public:
  static constexpr int kWidth = width_of(kAccess);
  static constexpr int kChunks = kElements / kWidth;

  // One chunk, as it lies in memory.
  template <class Element>
  struct alignas(kWidth == 1 ? sizeof(Element) : 16) Stored {
    Element elements[kWidth];
  };

  FREENORM_DEVICE RowSegment(unsigned row, unsigned first_column, unsigned chunk_stride,
                             unsigned columns)
      : row_(row), first_column_(first_column), chunk_stride_(chunk_stride), columns_(columns) {}

  // first_in gives the address of the thread's first chunk, and offset_of each chunk's distance
  // from there.
  template <class Element, class Void>
  [[nodiscard]] FREENORM_DEVICE Element* first_in(const BasicMatrix<Void>& operand) const {
    return static_cast<Element*>(operand.data) + (row_ * operand.row_stride + first_column_);
  }
  [[nodiscard]] FREENORM_DEVICE unsigned offset_of(int chunk) const {
    return chunk * chunk_stride_;
  }

  [[nodiscard]] FREENORM_DEVICE bool has(int chunk) const {
    return first_column_ + offset_of(chunk) < columns_;
  }

  // Sets `value = combine(value, element)`, unless the operand is absent.
  template <class Combine>
  FREENORM_DEVICE void read(ConstMatrix operand, Combine combine) {
    operand.dtype = dtype_under<kAccess>(operand.dtype);
    read_any_dtype(operand, combine);
  }

  template <class Combine>
  FREENORM_DEVICE void read(const ConstVector& operand, Combine combine) {
    read_any_dtype({operand.data, operand.dtype, 1, operand.size, 0}, combine);
  }

  // Sets `value = combine(value, element)` from chunks that have already been loaded.
  template <class Element, class Combine>
  FREENORM_DEVICE void read_loaded(const Stored<Element> (&loaded)[kChunks], Combine combine) {
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      float elements[kWidth];
      widen(loaded[chunk], elements);
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        values_[chunk][i] = combine(values_[chunk][i], elements[i]);
      }
    }
  }

  FREENORM_DEVICE void write(Matrix operand) const {
    if (operand.data != nullptr) {
      with_element(dtype_under<kAccess>(operand.dtype),
                   [&]<class Element>(Element) { write_from(first_in<Element>(operand)); });
    }
  }

  // Writes the values, with the first chunk at `first`.
  template <class Element>
  FREENORM_DEVICE void write_from(Element* first) const {
    for_each_chunk([&](int chunk) { store(values_[chunk], first + offset_of(chunk)); });
  }

  // Calls `function(value)` for each value inside the row.
  template <class Function>
  FREENORM_DEVICE void for_each(Function function) {
    for_each_chunk([&](int chunk) {
#pragma unroll
      for (float& value : values_[chunk]) {
        function(value);
      }
    });
  }

  // Calls `function(value, others' values...)` for every value, past the row too.
  template <class Function, class... Others>
  FREENORM_DEVICE void zip(Function function, const Others&... others) {
#pragma unroll
    for (int i = 0; i < kElements; ++i) {
      function(values_[i / kWidth][i % kWidth], others.values_[i / kWidth][i % kWidth]...);
    }
  }

 private:
  // Calls `function(chunk)` for each chunk inside the row.
  template <class Function>
  FREENORM_DEVICE void for_each_chunk(Function function) const {
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      if (has(chunk)) {
        function(chunk);
      }
    }
  }

  // `widen` and `store` convert packed chunks two values to an instruction, where a cast would take
  // one or two instructions for each value.
  template <class Element>
  static constexpr bool kIsPacked = sizeof(Stored<Element>) == sizeof(uint4);

  template <class Element>
  static FREENORM_DEVICE void widen(const Stored<Element>& stored, float (&values)[kWidth]) {
    if constexpr (kIsPacked<Element>) {
      Chunk<Element>{reinterpret_cast<const uint4&>(stored)}.unpack_to(values);
    } else {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        values[i] = static_cast<float>(stored.elements[i]);
      }
    }
  }

  template <class Element>
  static FREENORM_DEVICE void store(const float (&values)[kWidth], Element* destination) {
    if constexpr (kIsPacked<Element>) {
      *reinterpret_cast<uint4*>(destination) = Chunk<Element>::rounding(values).bits;
    } else {
      Stored<Element> rounded;
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        rounded.elements[i] = static_cast<Element>(values[i]);
      }
      *reinterpret_cast<Stored<Element>*>(destination) = rounded;
    }
  }

  template <class Combine>
  FREENORM_DEVICE void read_any_dtype(const ConstMatrix& operand, Combine combine) {
    if (operand.data == nullptr) {
      return;
    }
    with_element(operand.dtype, [&]<class Element>(Element) {
      const Element* first = first_in<const Element>(operand);
      Stored<Element> loaded[kChunks] = {};  // All loads start before any is used.
      for_each_chunk([&](int chunk) {
        loaded[chunk] = *reinterpret_cast<const Stored<Element>*>(first + offset_of(chunk));
      });
      read_loaded(loaded, combine);
    });
  }

  unsigned row_;
  unsigned first_column_;
  unsigned chunk_stride_;
  unsigned columns_;
  float values_[kChunks][kWidth] = {};
};

}  // namespace freenorm::detail
