// Divides the tiles of all sequences evenly among teams of CTAs, from the offsets alone.
//
// Think of the sequences laid end to end on a line, each after a gap that stands for the cost of
// starting it. A team takes the tiles that begin in its share of the line. The place of a sequence
// follows from its own offset, so nothing is scanned or stored.
#pragma once

#include <cstdint>

#include "attention/tiles.h"
#include "attention/warp_search.h"
#include "device/sequences.h"

namespace freenorm::detail {

// A team's part of one sequence: a run of whole tiles, but for the sequence's last.
struct SequenceSegment {
  int sequence;
  int begin;  // Rows of the sequence's batch entry.
  int end;
  bool starts_sequence;
  bool ends_sequence;

  [[nodiscard]] FREENORM_HOST_DEVICE int tiles() const { return ceil_div(end - begin, kTileRows); }
};

// One team's stretch of the line.
struct WorkRange {
  std::int64_t begin;
  std::int64_t end;
  int first_sequence;
};

// A sequence whose pieces are with this many teams in a row.
struct SplitSequence {
  int sequence;
  int peer_groups;
};

struct AttentionSchedule {
  Sequences sequences;
  int peer_groups;
  int gap;  // In rows.

  // For a whole warp.
  [[nodiscard]] FREENORM_HOST_DEVICE WorkRange work_range(int peer_group) const {
    // A line too long for 32 bits would take a 64-bit division, which is a call.
    const std::int64_t length = place(sequences.count);
    int shift = 0;
    while (length >> shift >= std::int64_t{1} << 31) {
      ++shift;
    }
    const std::int64_t even = (std::int64_t{static_cast<int>(length >> shift) / peer_groups} + 1)
                              << shift;
    const std::int64_t each = even > kTileRows ? even : kTileRows;  // So sharers are adjacent.
    const std::int64_t begin = peer_group * each;
    return {begin, begin + each,
            last_where(sequences.count, [&](int sequence) { return place(sequence) <= begin; })};
  }

  // For a whole warp: calls `function(segment)` for each that is not empty, in order.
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

  // For a whole warp: the sequence that the team starts but does not end. Without one, no teams.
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
    const std::int64_t last_group = last_tile / each;  // Past the last only if offsets are wild.
    return {sequence,
            static_cast<int>(last_group < peer_groups ? last_group + 1 : peer_groups) - peer_group};
  }

  // For a whole warp.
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
