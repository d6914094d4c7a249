// Numbers the work tiles of a long-KV or a portable kernel, from the offsets alone.
//
// A work tile is kWorkTileRows queries going forward, and as many keys going backward. Each has a
// slot in the list. A sequence's first slot follows from its own offset, so nothing is scanned. In
// exchange, a sequence may have one empty slot. Work tiles that read the same head of the same
// sequence are adjacent, and so find each other's data in L2.
#pragma once

#include <cstdint>

#include "attention/masks/window_mask.h"
#include "device/sequences.h"
#include "device/warp.h"
#include "freenorm/attention.h"

namespace freenorm::detail {

// One sequence in one tensor.
//
// The kernels see a varlen tensor as a batch with an entry at every token. So in any layout a
// sequence starts at row 0 of its entry, and TMA gives zeros for the rows before it.
struct Span {
  int entry;
  int token;
  int length;

  static FREENORM_HOST_DEVICE Span of(const Sequences& sequences, int sequence) {
    const int token = sequences.offset(sequence);
    const int length = sequences.offset(sequence + 1) - token;
    return {sequences.is_varlen() ? token : sequence, token, length > 0 ? length : 0};
  }

  [[nodiscard]] FREENORM_HOST_DEVICE int work_tiles() const {
    return ceil_div(length, kWorkTileRows);
  }

  // The positions in one of the sequence's work tiles, which are counted from the last.
  [[nodiscard]] FREENORM_HOST_DEVICE Range positions(int work_tile) const {
    const int first = first_position(work_tile, kWorkTileRows);
    return {first > -length ? first : -length, first + kWorkTileRows};
  }
};

// Where some rows of one head lie.
struct RowRun {
  Span span;
  int head;
  int position;  // That of the first row, which may lie before the sequence.

  [[nodiscard]] FREENORM_HOST_DEVICE RowRun from(int row) const {
    return {span, head, position + row};
  }
  [[nodiscard]] FREENORM_HOST_DEVICE bool has(int row) const {
    return position + row >= -span.length;
  }
  [[nodiscard]] FREENORM_HOST_DEVICE int token(int row) const {
    return span.token + span.length + position + row;
  }

  template <class Element, class Void>
  [[nodiscard]] FREENORM_HOST_DEVICE Element* in(const BasicHeads<Void>& view, int row) const {
    return static_cast<Element*>(view.data) + span.entry * view.batch_stride +
           head * view.head_stride + (span.length + position + row) * view.token_stride;
  }
};

struct WorkTileInfo {
  int sequence;
  int head;
  int rank;   // The slot's place among those of this head and sequence.
  Span span;  // Where the sequence lies.

  [[nodiscard]] FREENORM_HOST_DEVICE bool is_valid() const {
    return is_below(rank, span.work_tiles());
  }
};

struct WorkTileList {
  Sequences sequences;
  int heads;  // The number of heads that have work tiles of their own.

  // The most slots that any offsets can give.
  [[nodiscard]] std::int64_t capacity() const {
    const std::int64_t count = sequences.count;
    return heads * (sequences.is_varlen() ? sequences.rows / kWorkTileRows + count
                                          : count * ceil_div(sequences.rows, kWorkTileRows));
  }

  [[nodiscard]] FREENORM_HOST_DEVICE int size() const {
    return sequences.count > 0 ? first_slot(sequences.count) * heads : 0;
  }

  // Called by a whole warp. Describes the slot at `index`, which is below `size()`.
  [[nodiscard]] FREENORM_HOST_DEVICE WorkTileInfo at(int index) const {
    const int slot = index / heads;
    const int sequence =
        sequences.is_varlen()
            ? last_where(sequences.count, [&](int each) { return first_slot(each) <= slot; })
            : slot / first_slot(1);
    const int slots = first_slot(sequence + 1) - first_slot(sequence);
    const int place = index - first_slot(sequence) * heads;
    if (slots <= 0 || !is_below(place, slots * heads)) {
      // The slot is padding, or offsets decrease.
      return {};
    }
    return {sequence, place / slots, place % slots, Span::of(sequences, sequence)};
  }

 private:
  [[nodiscard]] FREENORM_HOST_DEVICE int first_slot(int sequence) const {
    return sequences.is_varlen() ? sequences.offset(sequence) / kWorkTileRows + sequence
                                 : sequence * ceil_div(sequences.rows, kWorkTileRows);
  }
};

}  // namespace freenorm::detail
