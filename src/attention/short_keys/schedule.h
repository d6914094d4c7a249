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
struct Piece {
  int sequence;
  int begin;  // Rows of the sequence's batch entry.
  int end;
  bool starts_sequence;
  bool ends_sequence;

  [[nodiscard]] FREENORM_HOST_DEVICE int tiles() const { return ceil_div(end - begin, kTileRows); }
};

// One team's stretch of the line.
struct Share {
  std::int64_t begin;
  std::int64_t end;
  int first_sequence;
};

// A sequence whose pieces are with this many teams in a row.
struct SharedSequence {
  int sequence;
  int teams;
};

struct AttentionSchedule {
  Sequences sequences;
  int teams;
  int gap;  // In rows.

  // For a whole warp.
  [[nodiscard]] FREENORM_HOST_DEVICE Share share(int team) const {
    // A line too long for 32 bits would take a 64-bit division, which is a call.
    const std::int64_t length = place(sequences.count);
    int shift = 0;
    while (length >> shift >= std::int64_t{1} << 31) {
      ++shift;
    }
    const std::int64_t even = (std::int64_t{static_cast<int>(length >> shift) / teams} + 1)
                              << shift;
    const std::int64_t each = even > kTileRows ? even : kTileRows;  // So sharers are adjacent.
    const std::int64_t begin = team * each;
    return {begin, begin + each,
            last_where(sequences.count, [&](int sequence) { return place(sequence) <= begin; })};
  }

  // For a whole warp: calls `function(piece)` for each that is not empty, in order.
  template <class Function>
  FREENORM_HOST_DEVICE void for_each_piece(const Share& share, Function function) const {
    for (int sequence = as_uniform(share.first_sequence);
         sequence < sequences.count && as_uniform(place(sequence) < share.end ? 1 : 0) != 0;
         ++sequence) {
      if (const Piece part = piece(sequence, share); part.begin < part.end) {
        function(part);
      }
    }
  }

  // For a whole warp: the sequence that the team starts but does not end. Without one, no teams.
  [[nodiscard]] FREENORM_HOST_DEVICE SharedSequence left_open(int team) const {
    const Share next = share(team + 1);
    const int sequence = next.first_sequence;
    const std::int64_t each = next.end - next.begin;
    const Piece own =
        sequence < sequences.count ? piece(sequence, {next.begin - each, next.begin, 0}) : Piece{};
    if (own.begin >= own.end || !own.starts_sequence || own.ends_sequence) {
      return {sequence, 0};
    }
    const int length = sequences.offset(sequence + 1) - sequences.offset(sequence);
    const std::int64_t last_tile =
        place(sequence) + gap + (length - 1) / kTileRows * std::int64_t{kTileRows};
    const std::int64_t last_team = last_tile / each;  // Past the last only if offsets are wild.
    return {sequence, static_cast<int>(last_team < teams ? last_team + 1 : teams) - team};
  }

  // For a whole warp.
  [[nodiscard]] FREENORM_HOST_DEVICE Piece piece(int sequence, const Share& share) const {
    const int offset = as_uniform(sequences.offset(sequence));
    const int length = as_uniform(sequences.offset(sequence + 1)) - offset;
    const auto rows_before = [&](std::int64_t border) {
      const std::int64_t rows = border - offset - (std::int64_t{sequence} + 1) * gap;
      const std::int64_t in_tiles = rows <= 0 ? 0 : round_up<std::int64_t>(rows, kTileRows);
      return static_cast<int>(in_tiles < length ? in_tiles : length);
    };
    const int first_row = sequences.is_packed() ? offset : 0;
    const int begin = as_uniform(rows_before(share.begin));
    const int end = as_uniform(rows_before(share.end));
    return {sequence, first_row + begin, first_row + end, begin == 0, end == length};
  }

 private:
  // Where a sequence's gap begins.
  [[nodiscard]] FREENORM_HOST_DEVICE std::int64_t place(int sequence) const {
    return sequences.offset(sequence) + std::int64_t{sequence} * gap;
  }
};

}  // namespace freenorm::detail
