// A stream-K partition: divides the tiles of all sequences into units of work, from the offsets
// alone.
//
// The rows of all sequences are laid end to end, each sequence after a gap that stands for the cost
// of starting it. That line is cut into equal stretches, each with the tiles that begin in it. The
// place of a sequence follows from its own offset, so nothing is scanned or stored.
//
// A cut through a sequence is dear, so a stretch is divided further without any: each of its equal
// slices takes the segments that begin there. A slice is a unit of work, and a peer group's queue
// has those of one or more stretches.
#pragma once

#include <cstdint>

#include "attention/short_keys/shape.h"
#include "device/sequences.h"
#include "device/warp.h"

namespace freenorm::detail {

// A segment's slice and KV block, and where it lies in its sequence. nvcc would keep each byte of a
// bit field in a register of its own.
class SegmentTag {
 public:
  SegmentTag() = default;
  FREENORM_HOST_DEVICE SegmentTag(int slice, bool starts_sequence, bool ends_sequence)
      : bits_(slice << 5 | (starts_sequence ? 4 : 0) | (ends_sequence ? 2 : 0)) {}

  [[nodiscard]] FREENORM_HOST_DEVICE int slice() const { return bits_ >> 5; }
  [[nodiscard]] FREENORM_HOST_DEVICE bool starts_sequence() const { return (bits_ & 4) != 0; }
  [[nodiscard]] FREENORM_HOST_DEVICE bool ends_sequence() const { return (bits_ & 2) != 0; }

  [[nodiscard]] FREENORM_HOST_DEVICE int kv_block() const { return bits_ >> 3 & 3; }
  FREENORM_HOST_DEVICE void set_kv_block(int kv_block) { bits_ |= kv_block << 3; }
  static_assert(most_backward_kv_blocks(DType::kBFloat16) <= 4);

  // The same tag, whose KV block the compiler knows in a kernel that takes only one.
  template <bool kHasKvBlocks>
  [[nodiscard]] FREENORM_HOST_DEVICE SegmentTag known() const {
    SegmentTag tag = *this;
    tag.bits_ &= kHasKvBlocks ? ~0 : ~(3 << 3);
    return tag;
  }

  // The tag of a segment's first tile is the segment's, and that of the others is `continued`.
  [[nodiscard]] FREENORM_HOST_DEVICE bool starts_segment() const { return (bits_ & 1) == 0; }
  [[nodiscard]] FREENORM_HOST_DEVICE SegmentTag continued() const {
    SegmentTag tag = *this;
    tag.bits_ |= 1;
    return tag;
  }

 private:
  int bits_;
};

// A stretch's part of one sequence: a run of tiles, of which only the sequence's last may be
// partial.
struct alignas(16) SequenceSegment {
  int sequence;
  int begin;  // `begin` and `end` are rows of the sequence's batch entry.
  int end;
  SegmentTag tag;

  [[nodiscard]] FREENORM_HOST_DEVICE bool exists() const { return begin < end; }
  [[nodiscard]] FREENORM_HOST_DEVICE int tiles() const { return ceil_div(end - begin, kTileRows); }
};

// A range of places on the line.
struct Stretch {
  std::int64_t begin;
  std::int64_t end;
};

struct Slice {
  Stretch stretch;
  std::int64_t end;  // The slice takes sequences whose place is before this.
  int index;
  int sequence;  // The first that it takes.
};

// A sequence that is split among consecutive stretches.
struct SplitSequence {
  int sequence;
  int stretches;
};

// A whole warp calls each member that reads the offsets.
struct AttentionSchedule {
  Sequences sequences;
  int peer_groups;
  int gap;  // The cost of starting a sequence, in rows.
  int stretches_per_group = 1;
  int slices_per_stretch = 1;

  [[nodiscard]] FREENORM_HOST_DEVICE int stretches() const {
    return peer_groups * stretches_per_group;
  }
  [[nodiscard]] FREENORM_HOST_DEVICE int slices() const { return stretches() * slices_per_stretch; }

  // The length of each peer group's queue.
  [[nodiscard]] FREENORM_HOST_DEVICE int units() const {
    return stretches_per_group * slices_per_stretch;
  }

  [[nodiscard]] FREENORM_HOST_DEVICE Slice slice(int index) const {
    const std::int64_t width = slice_width();
    const int within = index % slices_per_stretch;
    const std::int64_t begin = index * width;
    // A stretch's first slice also takes the rest of the sequence that the cut falls in.
    const int before = sequence_at(within == 0 ? begin : begin - 1);
    const int sequence = within == 0 || place(before) >= begin ? before : before + 1;
    return {{begin - within * width, begin + (slices_per_stretch - within) * width},
            begin + width,
            index,
            sequence};
  }

  // Returns the slice's first segment from `sequence` on that is not empty, and moves `sequence`
  // past it. If there is none, the result does not exist.
  [[nodiscard]] FREENORM_HOST_DEVICE SequenceSegment next_segment(const Slice& slice,
                                                                  int& sequence) const {
    while (as_uniform(sequence < sequences.count && place(sequence) < slice.end ? 1 : 0) != 0) {
      if (const auto found = segment(sequence++, slice.stretch, slice.index); found.exists()) {
        return found;
      }
    }
    return {};
  }

  // Returns the sequence that a stretch starts but does not end. If there is none, the result has
  // zero stretches.
  [[nodiscard]] FREENORM_HOST_DEVICE SplitSequence left_open(int stretch) const {
    const std::int64_t width = slice_width() * slices_per_stretch;
    const std::int64_t end = (stretch + 1) * width;
    const int sequence = sequence_at(end);
    const SequenceSegment own =
        sequence < sequences.count ? segment(sequence, {end - width, end}, 0) : SequenceSegment{};
    if (!own.exists() || !own.tag.starts_sequence() || own.tag.ends_sequence()) {
      return {sequence, 0};
    }
    const int length = sequences.offset(sequence + 1) - sequences.offset(sequence);
    const std::int64_t last_tile =
        place(sequence) + gap + (length - 1) / kTileRows * std::int64_t{kTileRows};
    // `last` lies past the last stretch only if the offsets are invalid.
    const std::int64_t last = last_tile / width;
    return {sequence, static_cast<int>(last < stretches() ? last + 1 : stretches()) - stretch};
  }

 private:
  // Where a sequence's gap begins.
  [[nodiscard]] FREENORM_HOST_DEVICE std::int64_t place(int sequence) const {
    return sequences.offset(sequence) + std::int64_t{sequence} * gap;
  }

  // The last sequence that begins at or before `where`, or else the first.
  [[nodiscard]] FREENORM_HOST_DEVICE int sequence_at(std::int64_t where) const {
    return last_where(sequences.count, [&](int sequence) { return place(sequence) <= where; });
  }

  [[nodiscard]] FREENORM_HOST_DEVICE std::int64_t slice_width() const {
    // The shift is for a length beyond 32 bits, which would take a 64-bit division, which is a
    // call.
    const std::int64_t length = place(sequences.count);
    int shift = 0;
    while (length >> shift >= std::int64_t{1} << 31) {
      ++shift;
    }
    const std::int64_t even = (std::int64_t{static_cast<int>(length >> shift) / slices()} + 1)
                              << shift;
    // A slice is at least a tile, so that the stretches which split a sequence are adjacent.
    return even > kTileRows ? even : kTileRows;
  }

  [[nodiscard]] FREENORM_HOST_DEVICE SequenceSegment segment(int sequence, Stretch stretch,
                                                             int slice) const {
    const int offset = sequences.offset(sequence);
    const int length = sequences.offset(sequence + 1) - offset;
    const auto rows_before = [&](std::int64_t border) {
      const std::int64_t rows = border - offset - (std::int64_t{sequence} + 1) * gap;
      const std::int64_t in_tiles = rows <= 0 ? 0 : round_up<std::int64_t>(rows, kTileRows);
      return static_cast<int>(in_tiles < length ? in_tiles : length);
    };
    const int first_row = sequences.is_varlen() ? offset : 0;
    const int begin = as_uniform(rows_before(stretch.begin));
    const int end = as_uniform(rows_before(stretch.end));
    return {sequence, first_row + begin, first_row + end, {slice, begin == 0, end == length}};
  }
};

}  // namespace freenorm::detail
