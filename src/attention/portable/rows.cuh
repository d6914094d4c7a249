// Rows of one head, in global and in shared memory, and how a warp moves them.
#pragma once

#include <cstddef>
#include <cute/arch/copy_sm75.hpp>

#include "attention/work_tile_list.h"
#include "device/async_copy.cuh"
#include "device/chunk.cuh"
#include "device/store_if.cuh"
#include "warp/fragment.cuh"

namespace freenorm::detail {

// In global memory, a warp moves whole rows in each pass. A lane has one chunk of one of them.
template <int kSize>
struct Passes {
  static constexpr int kRowChunks = kSize / kChunkElements;
  static constexpr int kRows = kWarpSize / kRowChunks;

  static FREENORM_DEVICE int column(int lane = lane_index()) {
    return lane % kRowChunks * kChunkElements;
  }
  static FREENORM_DEVICE int row(int pass, int lane = lane_index()) {
    return pass * kRows + lane / kRowChunks;
  }

  // Calls `function(pass)` for each pass over `kCount` rows.
  template <int kCount, class Function>
  static FREENORM_DEVICE void over(Function function) {
#pragma unroll
    for (int pass = 0; pass < kCount / kRows; ++pass) {
      function(pass);
    }
  }
};

// The lane's chunks of a run of 16-bit rows. It has none before the sequence, or past the head.
template <int kSize, class Void>
class LaneChunks {
  using Layout = Passes<kSize>;
  template <class Value>
  using Stored = std::conditional_t<std::is_const_v<Void>, const Value, Value>;

 public:
  FREENORM_DEVICE LaneChunks(const BasicHeads<Void>& view, const RowRun& run, int lane)
      : first_(reinterpret_cast<Stored<std::byte>*>(
            run.in<Stored<std::uint16_t>>(view, Layout::row(0, lane)) + Layout::column(lane))),
        pass_bytes_(Layout::kRows * kOperandBytes * view.token_stride),
        first_row_(Layout::column(lane) < view.head_size
                       ? -run.span.length - run.position - Layout::row(0, lane)
                       : INT_MAX) {}

  [[nodiscard]] FREENORM_DEVICE bool has(int pass) const {
    return pass * Layout::kRows >= first_row_;
  }
  [[nodiscard]] FREENORM_DEVICE Stored<uint4>* at(int pass) const {
    return reinterpret_cast<Stored<uint4>*>(first_ + pass * pass_bytes_);
  }

  [[nodiscard]] FREENORM_DEVICE uint4 read(int pass) const {
    return has(pass) ? *at(pass) : uint4{};
  }
  FREENORM_DEVICE void write(int pass, uint4 bits) const {
    store_if(has(pass), __cvta_generic_to_global(at(pass)), bits);
  }

 private:
  Stored<std::byte>* first_;
  std::int64_t pass_bytes_;
  int first_row_;  // Counted from the lane's row of the first pass.
};

template <int kSize, class Void>
FREENORM_DEVICE LaneChunks<kSize, Void> chunks_of(const BasicHeads<Void>& view, const RowRun& run,
                                                  int lane = lane_index()) {
  return {view, run, lane};
}

// Starts to bring `kCount` rows into L2. Each lane takes one row.
template <int kSize, int kCount, class Void>
FREENORM_DEVICE void prefetch_rows(const BasicHeads<Void>& view, const RowRun& run) {
  constexpr int kLineColumns = 128 / kOperandBytes;
  const int lane = fresh_lane_index();
  const auto* row = run.in<const std::uint16_t>(view, lane);
#pragma unroll
  for (int column = 0; column < kSize; column += kLineColumns) {
    if (lane < kCount && run.has(lane) && column < view.head_size) {
      prefetch_to_l2(row + column);
    }
  }
}

// Rows of 16-bit values in shared memory. The index of each chunk is XORed with its row's modulo 8,
// so that the eight rows of a matrix lie in different banks. A whole warp calls each member.
template <int kSize>
class SharedRows {
  using Layout = Passes<kSize>;
  static constexpr int kRowBytes = kSize * kOperandBytes;

 public:
  FREENORM_DEVICE explicit SharedRows(std::byte* data) : data_(data) {}

  // `row` is a multiple of 8.
  [[nodiscard]] FREENORM_DEVICE SharedRows from(int row) const {
    return SharedRows(data_ + row * kRowBytes);
  }

  [[nodiscard]] FREENORM_DEVICE uint4& chunk(int pass, int lane = lane_index()) const {
    return at<uint4>(Layout::row(pass, lane), Layout::column(lane), 0);
  }

  // Starts to copy `kCount` rows. What the tensor lacks becomes zero.
  template <int kCount>
  FREENORM_DEVICE void load(const ConstHeads& view, const RowRun& run) const {
    const int lane = fresh_lane_index();
    const auto source = chunks_of<kSize>(view, run, lane);
    Layout::template over<kCount>([&](int pass) {
      cp_async_zfill<false>(chunk(pass, lane), source.at(pass), source.has(pass));
    });
  }

  // Replaces `kCount` rows that only this warp uses, and waits for all of its copies.
  template <int kCount>
  FREENORM_DEVICE void fetch(const ConstHeads& view, const RowRun& run) const {
    __syncwarp();  // Guards overwriting the rows.
    load<kCount>(view, run);
    cp_async_commit();
    cp_async_wait<0>();
    __syncwarp();  // Guards reading them.
  }

  // Adds the first 16 rows to a sheet of results.
  template <class Element>
  FREENORM_DEVICE void add_to(Accumulator<kSize>& sheet) const {
    for_each_strip(sheet,
                   [&](Strip& strip, int first) { strip += unpack<Element>(read_packed(first)); });
  }

  // Stores the first 16 rows.
  FREENORM_DEVICE void store(const Heads& view, const RowRun& run) const {
    __syncwarp();  // Guards reading what the other lanes wrote.
    const int lane = fresh_lane_index();
    const auto result = chunks_of<kSize>(view, run, lane);
    Layout::template over<kWarpRows>([&](int pass) { result.write(pass, chunk(pass, lane)); });
    __syncwarp();  // Guards overwriting it.
  }

  // Rounds some columns of the first 16 rows, from group `first` on. A lane writes exactly the
  // elements that `read_packed` gives it.
  template <class Element, int kColumns>
  FREENORM_DEVICE void write(Accumulator<kColumns>& values, int first = 0) const {
    __syncwarp();  // Guards overwriting what the other lanes were reading.
    const int lane = fresh_lane_index();
    values.for_each([&](float2 pair, int group, int half) {
      from(half * kMatrixRows)
          .template at<std::uint32_t>(lane / kQuadSize, lane % kQuadSize * 2, first + group) =
          pack<Element>(pair);
    });
  }

  // The members below read the 16 x 16 values from column group `first` on, which is even.
  [[nodiscard]] FREENORM_DEVICE PackedStrip read_packed(int first) const {
    PackedStrip strip;
    auto& bits = strip.pairs;
    cute::SM75_U32x4_LDSM_N::copy(matrices_down(first), bits[0][0], bits[0][1], bits[1][0],
                                  bits[1][1]);
    return strip;
  }

  // As the second operand of mma, for `a @ rows.T`. Each of the two groups is eight rows.
  [[nodiscard]] FREENORM_DEVICE PackedStrip read_rows(int first) const {
    const int lane = lane_index();
    const auto& row = at<cute::uint128_t>(lane / kWarpRows * kMatrixRows + lane % kMatrixRows,
                                          lane / kMatrixRows % 2 * kGroupColumns, first);
    PackedStrip strip;
    auto& bits = strip.pairs;
    cute::SM75_U32x4_LDSM_N::copy(row, bits[0][0], bits[0][1], bits[1][0], bits[1][1]);
    return strip;
  }

  // As the second operand of mma, for `a @ rows`. Each of the two groups is eight columns.
  [[nodiscard]] FREENORM_DEVICE PackedStrip read_columns(int first) const {
    PackedStrip strip;
    auto& bits = strip.pairs;
    cute::SM75_U16x8_LDSM_T::copy(matrices_down(first), bits[0][0], bits[0][1], bits[1][0],
                                  bits[1][1]);
    return strip;
  }

 private:
  static constexpr int kMatrixRows = 8;

  // The lane's own part of the address comes first, so that all accesses share it.
  template <class Value>
  [[nodiscard]] FREENORM_DEVICE Value& at(int row, int lane_column, int group) const {
    const int lane_offset = row * kRowBytes + (lane_column * kOperandBytes ^ row % 8 * 16);
    return *reinterpret_cast<Value*>(data_ + (lane_offset ^ group % 8 * 16) + group / 8 * 128);
  }

  // ldmatrix reads four 8 x 8 matrices, of which each lane names one row. These go down first.
  [[nodiscard]] FREENORM_DEVICE const cute::uint128_t& matrices_down(int first) const {
    return at<cute::uint128_t>(lane_index() % kWarpRows, lane_index() / kWarpRows * kGroupColumns,
                               first);
  }

  std::byte* data_;
};

}  // namespace freenorm::detail
