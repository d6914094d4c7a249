// Stores results that are shaped like q.
#pragma once

#include "attention/attention_params.h"
#include "hopper/panel.cuh"
#include "hopper/tma.cuh"

namespace freenorm::detail {

// Writes one warp's rows a panel at a time. Each member is for a whole warp.
template <class Element>
class TokenWriter {
 public:
  FREENORM_DEVICE explicit TokenWriter(std::byte* panel) : panel_(panel) {}

  // Stores the first `rows`, which may be any number.
  FREENORM_DEVICE void store(const TokenMaps& maps, HeadCorner corner, int rows,
                             const PackedFragment<kBoxEdge>& values) const {
    fill(values);
    issue_stores([&] {
      if (__builtin_expect(rows >= kWarpRows, 1)) {
        store_head_box(maps.panels, corner, panel_);
        return;
      }
#pragma unroll 1
      for (int row = 0; row < rows; ++row, ++corner.row) {
        store_head_box(maps.rows, corner,
                       panel_ + row * kLineBytes);  // Its address sets its swizzle.
      }
    });
  }

  // Stores them all, but for any past the tensor's end.
  FREENORM_DEVICE void store(const CUtensorMap& panels, HeadCorner corner,
                             const PackedFragment<kBoxEdge>& values) const {
    fill(values);
    issue_stores([&] { store_head_box(panels, corner, panel_); });
  }

  // Leaves the values in the panel, for the copy engine or the tensor cores.
  FREENORM_DEVICE void fill(const PackedFragment<kBoxEdge>& values) const {
    wait_for_stores();
    Panel<Element>(panel_).write_all(values);
    hand_to_copy_engine();
  }

 private:
  std::byte* panel_;
};

// For `threads` in all: zeroes one head of the rows that lie outside every packed sequence.
FREENORM_DEVICE void zero_padding(const Heads& result, const Sequences& sequences, int head,
                                  int thread, int threads) {
  constexpr int kRowChunks = kHeadSize * 2 / sizeof(uint4);
  const auto zero = [&](int begin, int end) {
    auto* first = static_cast<std::uint16_t*>(result.data) + head * result.head_stride;
#pragma unroll 1
    for (int row = begin + thread / kRowChunks; row < end; row += threads / kRowChunks) {
      reinterpret_cast<uint4*>(first + row * result.token_stride)[thread % kRowChunks] = {};
    }
  };
  if (sequences.is_packed()) {
    zero(0, sequences.offset(0));
    zero(sequences.offset(sequences.count), sequences.rows);
  }
}

}  // namespace freenorm::detail
