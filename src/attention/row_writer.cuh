// Stores results that are shaped like q or like k.
#pragma once

#include <cstdint>
#include <type_traits>

#include "attention/attention_params.h"
#include "device/store_if.cuh"
#include "hopper/panel.cuh"
#include "hopper/tma.cuh"

namespace freenorm::detail {

// Whether a head has all the columns of a fragment, or only as many as its view says.
enum class Columns : std::uint8_t { kAll, kOfTheView };

// Stores up to 16 rows of one head, a panel at a time, through a panel that belongs to the warp.
//
// It uses ordinary stores. TMA would take a fence and a wait for each panel, and could not stop at
// the end of a varlen sequence.
template <class Element, Columns kStored = Columns::kAll>
class RowWriter {
  static_assert(Panel<Element>::kColumns == kPanelColumns);

 public:
  // A whole warp calls each member. Rows before zero, and from `end` on, are left out.
  FREENORM_DEVICE RowWriter(const Heads& result, HeadCoord coord, int end, Panel<Element> panel)
      : panel_(panel),
        first_row_(fresh_lane_index() / kLineChunks),
        chunk_(fresh_lane_index() % kLineChunks),
        row_(coord.row + first_row_),
        end_(end),
        columns_(static_cast<int>(result.head_size) - coord.column),
        pass_bytes_(kRowsAtOnce * result.token_stride * sizeof(Element)) {
    Element* row = static_cast<Element*>(result.data) + coord.entry * result.batch_stride +
                   coord.head * result.head_stride + row_ * result.token_stride + coord.column;
    first_ = __cvta_generic_to_global(row) + chunk_ * sizeof(uint4);
  }

  template <class Pair, int kColumns>
  FREENORM_DEVICE void store(const Fragment<Pair, kColumns>& rows) const {
#pragma unroll
    for (int box = 0; box < kColumns / kPanelColumns; ++box) {
      auto part = rows.template part<kPanelColumns>(box);
      if constexpr (std::is_same_v<Pair, float2>) {
        write(pack<Element>(part), box, false);
      } else {
        write(part, box, false);
      }
    }
  }

  // It `adds` only in bf16, to rows that this warp has written before. Each lane then has the same
  // elements again, which fixes the order.
  FREENORM_DEVICE void store_or_add(const PackedPanel& rows, bool adds) const {
    write(rows, 0, adds);
  }

 private:
  static constexpr int kLineChunks = kLineBytes / sizeof(uint4);
  static constexpr int kRowsAtOnce = kWarpSize / kLineChunks;
  static constexpr int kPasses = kWarpRows / kRowsAtOnce;

  FREENORM_DEVICE void write(const PackedPanel& values, int box, bool adds) const {
    panel_.write_all(values);
    __syncwarp();
    uint4 chunks[kPasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      chunks[pass] = panel_.chunk(pass / 2, first_row_ + pass % 2 * kRowsAtOnce, chunk_);
    }
    __syncwarp();
    const bool has_column =
        kStored == Columns::kAll || box * kPanelColumns + chunk_ * kGroupColumns < columns_;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const bool exists = has_column && is_below(row_ + pass * kRowsAtOnce, end_);
      const std::uint64_t address = first_ + pass * pass_bytes_ + box * kLineBytes;
      adds ? add_bf16_if(exists, address, chunks[pass]) : store_if(exists, address, chunks[pass]);
    }
  }

  Panel<Element> panel_;
  // first_row_, chunk_, row_ and the address first_ differ from lane to lane.
  int first_row_;
  int chunk_;
  int row_;
  int end_;
  int columns_;
  std::uint64_t first_;
  std::uint64_t pass_bytes_;
};

}  // namespace freenorm::detail
