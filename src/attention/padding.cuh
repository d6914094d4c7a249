// Zeroes the rows of a result that lie outside every varlen sequence.
#pragma once

#include <cstdint>

#include "device/sequences.h"
#include "freenorm/attention.h"

namespace freenorm::detail {

// One thread's share of the padding: some of the heads, and a part of each.
struct PaddingShare {
  int first_head;
  int head_increment;
  int thread;
  int threads;  // How many threads have these heads: whole warps.
};

template <int kSize>
FREENORM_DEVICE void zero_padding(const Heads& result, const Sequences& sequences,
                                  PaddingShare share) {
  constexpr int kRowChunks = kSize * 2 / sizeof(uint4);
  const auto zero = [&](int begin, int end) {
#pragma unroll 1
    for (int row = begin + share.thread / kRowChunks; row < end;
         row += share.threads / kRowChunks) {
      auto* first = static_cast<std::uint16_t*>(result.data) + row * result.token_stride;
#pragma unroll 1
      for (int head = share.first_head; head < result.heads; head += share.head_increment) {
        reinterpret_cast<uint4*>(first + head * result.head_stride)[share.thread % kRowChunks] = {};
      }
    }
  };
  const bool has_column = share.thread % kRowChunks * (kSize / kRowChunks) < result.head_size;
  if (sequences.is_varlen() && result.data != nullptr && has_column) {
    zero(0, sequences.offset(0));
    zero(sequences.offset(sequences.count), sequences.rows);
  }
}

}  // namespace freenorm::detail
