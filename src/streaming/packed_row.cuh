// One thread's share of a row of 16-bit elements, which it keeps as they lie in memory. So it holds
// twice the columns of a RowSegment, and unpacks them each time that it needs them.
#pragma once

#include "streaming/row_segment.cuh"
#include "streaming/streaming_grid.h"

namespace freenorm::detail {

// PackedShare says which columns the thread has. It spends no instruction on the chunks that it
// lacks, so a row need not fill its row group.
template <Access kAccess>
class PackedRow {
  static constexpr bool kIsRagged = is_ragged(kAccess);

 public:
  using Element = ElementOf<dtype_under(kAccess, DType::kFloat32)>;

  // Starts to load the thread's share of `piece`, which is a whole row or empty.
  FREENORM_DEVICE PackedRow(const ConstMatrix& x, unsigned row, const RowPiece& piece,
                            int chunks_each)
      : row_(row),
        share_(PackedShare::of(piece, chunks_each, threadIdx.x)),
        loose_column_(kIsRagged ? piece.loose_column(threadIdx.x) : -1) {
    const Element* source = row_in<const Element>(x);
    if (loose_column_ >= 0) {
      loose_ = source[loose_column_];
    }
#pragma unroll
    for (int chunk = 0; chunk < kPackedChunks; ++chunk) {
      chunks_[chunk].bits = load_past_l1(
          source + share_.first_column + PackedShare::offset_of(chunk), share_.has(chunk));
    }
  }

  // Calls `function(value)` for each of the thread's values.
  template <class Function>
  FREENORM_DEVICE void for_each(Function function) const {
    for_each_chunk([&](int, const WideChunk& values) {
      for_each_element([&](int i) { function(values[i]); });
    });
    if (loose_column_ >= 0) {
      function(static_cast<float>(loose_));
    }
  }

  // Writes `function(value, weight, bias)` for each of the thread's values. A vector that is null
  // gives zeros.
  template <class Parameter, class Function>
  FREENORM_DEVICE void write(const Matrix& output, const Parameter* weight, const Parameter* bias,
                             Function function) const {
    Element* destination = row_in<Element>(output);
    if (loose_column_ >= 0) {
      const auto element_of = [&](const Parameter* vector) {
        return vector == nullptr ? 0 : static_cast<float>(vector[loose_column_]);
      };
      destination[loose_column_] = static_cast<Element>(
          function(static_cast<float>(loose_), element_of(weight), element_of(bias)));
    }
    for_each_chunk([&](int chunk, WideChunk& values) {
      WideChunk weights;
      WideChunk biases;
      read(weight, chunk, weights);
      read(bias, chunk, biases);
      for_each_element([&](int i) { values[i] = function(values[i], weights[i], biases[i]); });
      write_chunk(destination + share_.first_column + PackedShare::offset_of(chunk), values);
    });
  }

 private:
  // A row is read once, so it leaves L1 to the vectors, which every row needs. Behind a branch,
  // each load would work out the row's address again.
  static FREENORM_DEVICE uint4 load_past_l1(const Element* aligned, bool exists) {
    uint4 bits{};
    asm volatile(
        "{ .reg .pred exists; setp.ne.s32 exists, %5, 0;"
        "  @exists ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4]; }"
        : "+r"(bits.x), "+r"(bits.y), "+r"(bits.z), "+r"(bits.w)
        : "l"(aligned), "r"(static_cast<int>(exists)));
    return bits;
  }

  template <class Parameter>
  FREENORM_DEVICE void read(const Parameter* vector, int chunk, WideChunk& values) const {
    VectorChunk<Parameter, kIsRagged> loaded{};
    if (vector != nullptr) {
      loaded.load(vector, share_.first_column, PackedShare::offset_of(chunk));
    }
    loaded.unpack_to(values, share_.first_column);
  }

  // Calls `function(chunk, values)` for each chunk that the thread has.
  template <class Function>
  FREENORM_DEVICE void for_each_chunk(Function function) const {
#pragma unroll
    for (int chunk = 0; chunk < kPackedChunks; ++chunk) {
      if (!share_.has(chunk)) {
        break;
      }
      WideChunk values;
      chunks_[chunk].unpack_to(values);
      function(chunk, values);
    }
  }

  template <class Stored, class Void>
  [[nodiscard]] FREENORM_DEVICE Stored* row_in(const BasicMatrix<Void>& matrix) const {
    return static_cast<Stored*>(matrix.data) + row_ * matrix.row_stride;
  }

  unsigned row_;
  PackedShare share_;
  int loose_column_;  // Negative if the thread has none.
  Chunk<Element> chunks_[kPackedChunks];
  Element loose_ = {};
};

}  // namespace freenorm::detail
