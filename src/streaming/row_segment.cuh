// One thread's share of a segment of one row, in fp32 registers.
#pragma once

#include <cstring>

#include "device/async_copy.cuh"
#include "device/chunk.cuh"
#include "device/dropout.h"
#include "streaming/row_piece.h"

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

// A chunk of an aligned vector, as it was loaded. It is zero until then. Under a ragged row the
// chunk is not aligned, so this holds its ChunkWindow.
template <class Element, bool kIsRagged>
class VectorChunk {
  using Window = ChunkWindow<sizeof(Element)>;
  static constexpr int kBytes = kIsRagged ? sizeof(Window) : kChunkElements * sizeof(Element);
  using Load = std::conditional_t<kBytes % sizeof(uint4) == 0, uint4, uint2>;

 public:
  // The thread's first chunk is at `first_column`, and this one is `offset` columns further on.
  FREENORM_DEVICE void load(const Element* vector, unsigned first_column, unsigned offset) {
    const Element* source = vector + (first_column - skipped(first_column)) + offset;
#pragma unroll
    for (unsigned i = 0; i < kBytes / sizeof(Load); ++i) {
      loads_[i] = reinterpret_cast<const Load*>(source)[i];
    }
  }

  FREENORM_DEVICE void unpack_to(WideChunk& values, unsigned first_column) const {
    Window window{};
    std::memcpy(&window, loads_, kBytes);
    const auto words = window.chunk(skipped(first_column));
    if constexpr (kIs16BitFloat<Element>) {
      Chunk<Element>{{words[0], words[1], words[2], words[3]}}.unpack_to(values);
    } else {
      for_each_element([&](int i) { values[i] = __uint_as_float(words[i]); });
    }
  }

 private:
  static FREENORM_DEVICE unsigned skipped(unsigned column) {
    return kIsRagged ? column % Window::kRunElements : 0;
  }

  Load loads_[kBytes / sizeof(Load)] = {};
};

// The thread has kElements columns, in chunks of adjacent ones that are `chunk_stride` columns
// apart. A chunk lies wholly inside the row or wholly past it, and is aligned to its size or to 16
// bytes. Elements past the row read as zero. For a ragged row, `columns` is where its chunks end,
// and the thread may have a loose column too.
template <Access kAccess, int kElements>
class RowSegment {
 public:
  static constexpr int kWidth = width_of(kAccess);
  static constexpr int kChunks = kElements / kWidth;
  static constexpr bool kIsRagged = is_ragged(kAccess);

  // One chunk, as it lies in memory.
  template <class Element>
  struct alignas(kWidth == 1 ? sizeof(Element) : 16) Stored {
    Element elements[kWidth];
  };

  FREENORM_DEVICE RowSegment(unsigned row, unsigned first_column, unsigned chunk_stride,
                             unsigned columns, int loose_column = -1)
      : row_(row),
        first_column_(first_column),
        chunk_stride_(chunk_stride),
        columns_(columns),
        loose_column_(loose_column) {}

  // The thread's share of what its row group holds.
  FREENORM_DEVICE RowSegment(unsigned row, const RowPiece& piece, unsigned thread = threadIdx.x)
      : RowSegment(row, piece.chunks_begin + thread * kWidth, blockDim.x * kWidth, piece.chunks_end,
                   piece.loose_column(thread)) {}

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

  [[nodiscard]] FREENORM_DEVICE bool has_loose() const { return kIsRagged && loose_column_ >= 0; }

  // The loose column's distance from the thread's first chunk.
  [[nodiscard]] FREENORM_DEVICE int loose_offset() const {
    return loose_column_ - static_cast<int>(first_column_);
  }

  // Sets `value = combine(value, element)`, unless the operand is absent.
  template <class Combine>
  FREENORM_DEVICE void read(ConstMatrix operand, Combine combine) {
    operand.dtype = dtype_under(kAccess, operand.dtype);
    read_any_dtype(operand, combine);
  }

  template <class Combine>
  FREENORM_DEVICE void read(const ConstVector& operand, Combine combine) {
    const ConstMatrix each_row{operand.data, operand.dtype, 1, operand.size, 0};
    if constexpr (kIsRagged) {
      read_shifted(each_row, combine);
    } else {
      read_any_dtype(each_row, combine);
    }
  }

  // Starts to bring the thread's chunks into L2, unless the operand is absent.
  FREENORM_DEVICE void prefetch(const ConstMatrix& operand) const {
    if (operand.data != nullptr) {
      with_element(operand.dtype, [&]<class Element>(Element) {
        const Element* first = first_in<const Element>(operand);
        for_each_chunk([&](int chunk) { prefetch_to_l2(first + offset_of(chunk)); });
      });
    }
  }

  // Sets `value = combine(value, element)` from chunks that have already been loaded.
  template <class Element, class Combine>
  FREENORM_DEVICE void read_loaded(const Stored<Element> (&loaded)[kChunks], Combine combine) {
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      read_loaded(chunk, loaded[chunk], combine);
    }
  }

  template <class Element, class Combine>
  FREENORM_DEVICE void read_loaded(int chunk, const Stored<Element>& loaded, Combine combine) {
    float elements[kWidth];
    widen(loaded, elements);
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      values_[chunk][i] = combine(values_[chunk][i], elements[i]);
    }
  }

  template <class Element, class Combine>
  FREENORM_DEVICE void read_loose(Element loaded, Combine combine) {
    if constexpr (kIsRagged) {
      loose_value_ = combine(loose_value_, static_cast<float>(loaded));
    }
  }

  FREENORM_DEVICE void write(Matrix operand) const {
    if (operand.data != nullptr) {
      with_element(dtype_under(kAccess, operand.dtype),
                   [&]<class Element>(Element) { write_from(first_in<Element>(operand)); });
    }
  }

  // Writes the values, with the first chunk at `first`.
  template <class Element>
  FREENORM_DEVICE void write_from(Element* first) const {
    for_each_chunk([&](int chunk) { store(values_[chunk], first + offset_of(chunk)); });
    if (has_loose()) {
      first[loose_offset()] = static_cast<Element>(loose_value_);
    }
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
    if (has_loose()) {
      function(loose_value_);
    }
  }

  // Multiplies each value by its factor in row `row` of the mask. `key` is the seed's value.
  FREENORM_DEVICE void drop_out(const DropoutParams& dropout, std::uint64_t key, unsigned row) {
    static_assert(!kIsRagged && kDropoutColumns % kWidth == 0);
    for_each_chunk([&](int chunk) {
      const unsigned column = first_column_ + offset_of(chunk);
      const unsigned skipped = kWidth == kDropoutColumns ? 0 : column % kDropoutColumns;
      const std::uint32_t kept = dropout.kept_bits(key, row, column / kDropoutColumns) >> skipped;
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        values_[chunk][i] *= (kept & 1U << i) != 0 ? dropout.kept_factor : 0;
      }
    });
  }

  // Sets the values past the row to zero.
  FREENORM_DEVICE void clear_outside() {
    static_assert(!kIsRagged);
#pragma unroll
    for (int i = 0; i < kElements; ++i) {
      float& value = values_[i / kWidth][i % kWidth];
      value = has(i / kWidth) ? value : 0;
    }
  }

  // Calls `function(value, others' values...)` for every value, past the row too.
  template <class Function, class... Others>
  FREENORM_DEVICE void zip(Function function, const Others&... others) {
#pragma unroll
    for (int i = 0; i < kElements; ++i) {
      function(values_[i / kWidth][i % kWidth], others.values_[i / kWidth][i % kWidth]...);
    }
    if constexpr (kIsRagged) {
      function(loose_value_, others.loose_value_...);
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
      const Element loose = load_loose<Element>(operand);
      Stored<Element> loaded[kChunks] = {};  // All loads start before any is used.
      for_each_chunk([&](int chunk) {
        loaded[chunk] = *reinterpret_cast<const Stored<Element>*>(first + offset_of(chunk));
      });
      read_loaded(loaded, combine);
      read_loose(loose, combine);
    });
  }

  template <class Combine>
  FREENORM_DEVICE void read_shifted(const ConstMatrix& vector, Combine combine) {
    if (vector.data == nullptr) {
      return;
    }
    with_element(vector.dtype, [&]<class Element>(Element) {
      const Element loose = load_loose<Element>(vector);
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        VectorChunk<Element, true> loaded;
        if (has(chunk)) {
          loaded.load(static_cast<const Element*>(vector.data), first_column_, offset_of(chunk));
        }
        WideChunk elements;
        loaded.unpack_to(elements, first_column_);
        for_each_element(
            [&](int i) { values_[chunk][i] = combine(values_[chunk][i], elements[i]); });
      }
      read_loose(loose, combine);
    });
  }

  template <class Element>
  [[nodiscard]] FREENORM_DEVICE Element load_loose(const ConstMatrix& operand) const {
    return has_loose() ? first_in<const Element>(operand)[loose_offset()] : Element{};
  }

  unsigned row_;
  unsigned first_column_;
  unsigned chunk_stride_;
  unsigned columns_;
  int loose_column_;  // Negative if the thread has none.
  float values_[kChunks][kWidth] = {};
  float loose_value_ = 0;
};

}  // namespace freenorm::detail
