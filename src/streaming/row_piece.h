// Which columns of a row move in aligned chunks, and which move singly.
//
// Ragged rows lie end to end, and their width is no multiple of 8. So the first aligned chunk of a
// row starts at a column from 0 to 7, its lead. The columns before and after the row's chunks are
// loose, and the first threads of a row group take one each.
//
//   column   0     lead                                lead + chunked_columns    columns
//            |loose|  chunk  |  chunk  | ... |  chunk  |          loose          |
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "streaming/row_access.h"

namespace freenorm::detail {

// A ragged row has fewer loose columns than this, so its row group has at least this many threads.
inline constexpr int kLooseSlots = 16;

// How many of a row's columns move in chunks. Every ragged row has the same number. It leaves 9 to
// 15 columns loose, which keeps each ChunkWindow inside its vector.
template <class Integer>
FREENORM_HOST_DEVICE constexpr Integer chunked_columns(Access access, Integer columns) {
  return is_ragged(access) ? (columns & ~7) - 8 : columns;
}

// Rows that are 8 apart have the same lead.
FREENORM_HOST_DEVICE constexpr int lead_of(Access access, unsigned row, unsigned columns) {
  return is_ragged(access) ? static_cast<int>((0U - row * columns) % 8) : 0;
}

// The adjacent columns of a row that a row group holds at once.
struct RowPiece {
  int begin = 0;
  int chunks_begin = 0;
  int chunks_end = 0;
  int end = 0;

  // Takes up to `span` of a row's chunked columns, from `start` on, with any loose ones beside
  // them.
  static FREENORM_HOST_DEVICE constexpr RowPiece of(Access access, unsigned row, int columns,
                                                    int start, int span) {
    const int lead = lead_of(access, row, columns);
    const int chunked = chunked_columns(access, columns);
    const int stop = std::min(start + span, chunked);
    return {start == 0 ? 0 : lead + start, lead + start, lead + stop,
            stop == chunked ? columns : lead + stop};
  }

  [[nodiscard]] FREENORM_HOST_DEVICE constexpr int size() const { return end - begin; }

  // The loose column that a thread of the row group takes, or -1.
  [[nodiscard]] FREENORM_HOST_DEVICE constexpr int loose_column(int thread) const {
    const int lead = chunks_begin - begin;
    const int column = thread < lead ? begin + thread : chunks_end + (thread - lead);
    return column < end ? column : -1;
  }
};

// The chunks of a ragged row are not aligned in a vector, such as the gain. So a thread loads the
// three aligned runs of four elements that hold its chunk.
template <int kElementBytes>
struct ChunkWindow {
  static constexpr int kRunElements = 4;
  static constexpr int kRunWords = kElementBytes;

  std::array<std::uint32_t, std::size_t{3} * kRunWords> words;

  // The chunk that starts `skipped` elements into the first run. Indexing `words` by a variable
  // would take them out of the registers.
  [[nodiscard]] FREENORM_HOST_DEVICE constexpr auto chunk(unsigned skipped) const {
    const auto word = [&](int index) -> std::uint64_t {
      const std::uint32_t near = words[index];
      const std::uint32_t far = words[index + kRunWords / 2];
      return (skipped & 2) != 0 ? far : near;
    };
    std::array<std::uint32_t, std::size_t{2} * kRunWords> chunk{};
    for (int i = 0; i < 2 * kRunWords; ++i) {
      chunk[i] = (word(i + 1) << 32 | word(i)) >> (skipped & 1) * 8 * kElementBytes;
    }
    return chunk;
  }
};

}  // namespace freenorm::detail
