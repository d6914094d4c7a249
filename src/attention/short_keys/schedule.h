// A stream-K partition: divides the tiles of all sequences evenly among the peer groups, from the
// offsets alone.
//
// The rows of all sequences are laid end to end, each sequence after a gap that stands for the cost
// of starting it. Each peer group gets an equal work range of that layout, and takes the tiles that
// begin in it. The place of a sequence follows from its own offset, so nothing is scanned or
// stored.
#pragma once

#include <cstdint>

#include "attention/tiles.h"
#include "attention/warp_search.h"
#include "device/sequences.h"

namespace freenorm::detail {

// A peer group's part of one sequence: a run of tiles, of which only the sequence's last may be
// partial.
struct SequenceSegment {
  int sequence;
  int begin;  // `begin` and `end` are rows of the sequence's batch entry.
  int end;
  bool starts_sequence;
  bool ends_sequence;

  [[nodiscard]] FREENORM_HOST_DEVICE int tiles() const { return ceil_div(end - begin, kTileRows); }
};

// One peer group's range of places in the partition.
struct WorkRange {
  std::int64_t begin;
  std::int64_t end;
  int first_sequence;
};

// A sequence that is split among `peer_groups` consecutive groups.
struct SplitSequence {
  int sequence;
  int peer_groups;
};

struct AttentionSchedule {
  Sequences sequences;
  int peer_groups;
  int gap;  // The cost of starting a sequence, in rows.

  // Called by a whole warp.
  [[nodiscard]] FREENORM_HOST_DEVICE WorkRange work_range(int peer_group) const {
    // The shift is for a length beyond 32 bits, which would take a 64-bit division, which is a
    // call.
    const std::int64_t length = place(sequences.count);
    int shift = 0;
    while (length >> shift >= std::int64_t{1} << 31) {
      ++shift;
    }
    const std::int64_t even = (std::int64_t{static_cast<int>(length >> shift) / peer_groups} + 1)
                              << shift;
    // A range is at least a tile, so that the groups that split a sequence are adjacent.
    const std::int64_t each = even > kTileRows ? even : kTileRows;
    const std::int64_t begin = peer_group * each;
    return {begin, begin + each,
            last_where(sequences.count, [&](int sequence) { return place(sequence) <= begin; })};
  }

  // Called by a whole warp. Calls `function(segment)` for each segment in the range that is not
  // empty, in order.
  template <class Function>
  FREENORM_HOST_DEVICE void for_each_segment(const WorkRange& work_range, Function function) const {
    for (int sequence = as_uniform(work_range.first_sequence);
         sequence < sequences.count && as_uniform(place(sequence) < work_range.end ? 1 : 0) != 0;
         ++sequence) {
      if (const SequenceSegment part = segment(sequence, work_range); part.begin < part.end) {
        function(part);
      }
    }
  }

  // Called by a whole warp. Returns the sequence that the peer group starts but does not end. If
  // there is none, the result has zero peer groups.
  [[nodiscard]] FREENORM_HOST_DEVICE SplitSequence left_open(int peer_group) const {
    const WorkRange next = work_range(peer_group + 1);
    const int sequence = next.first_sequence;
    const std::int64_t each = next.end - next.begin;
    const SequenceSegment own = sequence < sequences.count
                                    ? segment(sequence, {next.begin - each, next.begin, 0})
                                    : SequenceSegment{};
    if (own.begin >= own.end || !own.starts_sequence || own.ends_sequence) {
      return {sequence, 0};
    }
    const int length = sequences.offset(sequence + 1) - sequences.offset(sequence);
    const std::int64_t last_tile =
        place(sequence) + gap + (length - 1) / kTileRows * std::int64_t{kTileRows};
    // last_group lies past the last peer group only if the offsets are invalid.
    const std::int64_t last_group = last_tile / each;
    return {sequence,
            static_cast<int>(last_group < peer_groups ? last_group + 1 : peer_groups) - peer_group};
  }

  // Called by a whole warp.
  [[nodiscard]] FREENORM_HOST_DEVICE SequenceSegment segment(int sequence,
                                                             const WorkRange& work_range) const {
    const int offset = as_uniform(sequences.offset(sequence));
    const int length = as_uniform(sequences.offset(sequence + 1)) - offset;
    const auto rows_before = [&](std::int64_t border) {
      const std::int64_t rows = border - offset - (std::int64_t{sequence} + 1) * gap;
      const std::int64_t in_tiles = rows <= 0 ? 0 : round_up<std::int64_t>(rows, kTileRows);
      return static_cast<int>(in_tiles < length ? in_tiles : length);
    };
    const int first_row = sequences.is_varlen() ? offset : 0;
    const int begin = as_uniform(rows_before(work_range.begin));
    const int end = as_uniform(rows_before(work_range.end));
    return {sequence, first_row + begin, first_row + end, begin == 0, end == length};
  }

 private:
  // Where a sequence's gap begins.
  [[nodiscard]] FREENORM_HOST_DEVICE std::int64_t place(int sequence) const {
    return sequences.offset(sequence) + std::int64_t{sequence} * gap;
  }
};

}  // namespace freenorm::detail
