// Stores results that are shaped like q.
#pragma once

#include "attention/attention_params.h"
#include "hopper/panel.cuh"
#include "hopper/tma.cuh"

namespace freenorm::detail {

// Stores up to 16 rows of one head, a box's width at a time, by way of a panel of the warp's own.
//
// The copy engine would take a fence and a wait for each panel, and could not stop at the end of a
// packed sequence.
template <class Element>
class RowWriter {
 public:
  // Each member is for a whole warp.
  FREENORM_DEVICE RowWriter(const Heads& result, HeadCorner corner, int rows, Panel<Element> panel)
      : panel_(panel),
        first_row_(fresh_lane_index() / kLineChunks),
        chunk_(fresh_lane_index() % kLineChunks),
        rows_(rows - first_row_),
        step_(kRowsAtOnce * result.token_stride * sizeof(Element)) {
    Element* row = static_cast<Element*>(result.data) + corner.entry * result.batch_stride +
                   corner.head * result.head_stride +
                   (corner.row + first_row_) * result.token_stride + corner.column;
    first_ = __cvta_generic_to_global(row) + chunk_ * sizeof(uint4);
  }

  // Stores a whole head's width, of which `box_at(box)` packs a box's.
  template <class BoxAt>
  FREENORM_DEVICE void store(BoxAt box_at) const {
#pragma unroll
    for (int box = 0; box < kHeadBoxes; ++box) {
      panel_.write_all(box_at(box));
      store_panel(box);
    }
  }

  // Stores what the warp has written to the panel, which it may then write again.
  FREENORM_DEVICE void store_panel(int box = 0) const {
    __syncwarp();
    uint4 chunks[kSteps];
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      chunks[step] = panel_.chunk(step / 2, first_row_ + step % 2 * kRowsAtOnce, chunk_);
    }
    __syncwarp();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      store_if(step * kRowsAtOnce < rows_, first_ + step * step_ + box * kLineBytes, chunks[step]);
    }
  }

 private:
  static constexpr int kLineChunks = kLineBytes / sizeof(uint4);
  static constexpr int kRowsAtOnce = kWarpSize / kLineChunks;
  static constexpr int kSteps = kWarpRows / kRowsAtOnce;

  // The compiler would move the address arithmetic under the condition, and branch around both.
  static FREENORM_DEVICE void store_if(bool condition, std::uint64_t address, uint4 bits) {
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.v4.u32 [%1], {%2, %3, %4, %5}; }" ::"r"(
            static_cast<int>(condition)),
        "l"(address), "r"(bits.x), "r"(bits.y), "r"(bits.z), "r"(bits.w));
  }

  Panel<Element> panel_;
  int first_row_;  // The lane's, like the next three.
  int chunk_;
  int rows_;
  std::uint64_t first_;
  std::uint64_t step_;
};

}  // namespace freenorm::detail
