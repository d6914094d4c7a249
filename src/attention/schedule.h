// Divides the tiles of all sequences evenly among teams of CTAs, from the offsets alone.
//
// Think of the sequences laid end to end on a line, each after a gap that stands for the cost of
// starting it. A team takes the tiles that begin in its share of the line. The place of a sequence
// follows from its own offset, so nothing is scanned or stored.
#pragma once

#include <cstdint>

#include "hopper/geometry.h"

namespace freenorm::detail {

inline constexpr int kTileRows = kWarpGroupRows;

struct Sequences {
  const void* offsets;  // `count + 1` of them, or null if each sequence has all of `rows`.
  bool has_wide_offsets;
  int count;
  int rows;  // In one entry of q's batch, which has at most kMaxExtent in all. Packed q has one.

  [[nodiscard]] FREENORM_HOST_DEVICE bool is_packed() const { return offsets != nullptr; }

  // The tokens before a sequence. Whatever the offsets hold, this stays within q.
  [[nodiscard]] FREENORM_HOST_DEVICE int offset(int sequence) const {
    if (!is_packed()) {
      return sequence * rows;
    }
    const std::int64_t stored = has_wide_offsets
                                    ? static_cast<const std::int64_t*>(offsets)[sequence]
                                    : static_cast<const std::int32_t*>(offsets)[sequence];
    return static_cast<int>(stored < 0 ? 0 : stored > rows ? rows : stored);
  }

  [[nodiscard]] FREENORM_HOST_DEVICE int batch_entry(int sequence) const {
    return is_packed() ? 0 : sequence;
  }

  [[nodiscard]] FREENORM_HOST_DEVICE int token(int sequence, int row) const {
    return batch_entry(sequence) * rows + row;
  }
};

// A team's part of one sequence: a run of whole tiles, but for the sequence's last.
struct Piece {
  int sequence;
  int begin;  // Rows of the sequence's batch entry.
  int end;
  bool starts_sequence;
  bool ends_sequence;

  [[nodiscard]] FREENORM_HOST_DEVICE int tiles() const { return ceil_div(end - begin, kTileRows); }
};

// How many of a warp's lanes the predicate holds for. On the device, each lane tries its own.
template <class Predicate>
FREENORM_HOST_DEVICE int count_lanes(Predicate predicate) {
#ifdef __CUDA_ARCH__
  return __popc(__ballot_sync(kWholeWarp, predicate(threadIdx.x % kWarpSize)));
#else
  int count = 0;
  for (int lane = 0; lane < kWarpSize; ++lane) {
    count += predicate(lane) ? 1 : 0;
  }
  return count;
#endif
}

// For a value that all of a warp's lanes have. It proves that to the compiler, which then keeps
// what follows from it in uniform registers.
FREENORM_HOST_DEVICE int as_uniform(int value) {
#ifdef __CUDA_ARCH__
  return __shfl_sync(kWholeWarp, value, 0);
#else
  return value;
#endif
}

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
    return {team * each, (team + 1) * each, sequence_at(team * each)};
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

  // The last sequence that is not past `position`, or the first. Each round of loads cuts the range
  // into 32.
  [[nodiscard]] FREENORM_HOST_DEVICE int sequence_at(std::int64_t position) const {
    int first = 0;
    for (int left = sequences.count; left > 1;) {
      const int step = ceil_div(left, kWarpSize);
      const int passed = count_lanes([&](int lane) {
        return lane > 0 && lane * step < left && place(first + lane * step) <= position;
      });
      first += passed * step;
      left = left - passed * step < step ? left - passed * step : step;
    }
    return first;
  }
};

}  // namespace freenorm::detail
