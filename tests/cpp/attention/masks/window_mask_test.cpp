// What a window mask says of rows and tiles agrees with a test of each pair of a query and a key.
#include "attention/masks/window_mask.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cstdint>

#include "../imagined_sequences.h"

namespace freenorm::detail {
namespace {

constexpr int kRounds = 3000;

bool sees(const WindowMask& window, std::int64_t row, std::int64_t column) {
  return row - window.left <= column && column <= row + window.right;
}

bool contains(Range range, int value) { return range.begin <= value && value < range.end; }

int count_pairs(const WindowMask& window, Range rows, Range columns) {
  int count = 0;
  for (int row = rows.begin; row < rows.end; ++row) {
    for (int column = columns.begin; column < columns.end; ++column) {
      count += sees(window, row, column) ? 1 : 0;
    }
  }
  return count;
}

class WindowMaskTest : public ImaginedSequences {
 protected:
  int draw_side() { return draw(3) == 0 ? WindowMask::kUnbounded : draw(7); }
  WindowMask draw_window() { return {draw_side(), draw_side()}; }

  // Of one position or more.
  Range draw_range() {
    const int end = -draw(7);
    return {end - 1 - draw(5), end};
  }
};

TEST_F(WindowMaskTest, SeesExactlyTheTilesThatHaveAPair) {
  for (int round = 0; round < kRounds; ++round) {
    const WindowMask window = draw_window();
    const Range rows = draw_range();
    const int columns = draw(8);
    const int width = 1 << round % 8;
    const Range tiles = window.tiles_seen(rows, columns, width);
    int seen = 0;
    for (int tile = 0; tile * width < columns; ++tile) {
      const int first = first_position(tile, width);
      const bool has_pair =
          count_pairs(window, rows, {std::max(first, -columns), first + width}) > 0;
      ASSERT_EQ(contains(tiles, tile), has_pair) << "round " << round << ", tile " << tile;
      seen += has_pair ? 1 : 0;
    }
    ASSERT_EQ(tiles.size(), seen) << "round " << round;
  }
}

TEST_F(WindowMaskTest, CutsExactlyTheTilesThatLackAPair) {
  for (int round = 0; round < kRounds; ++round) {
    const WindowMask window = draw_window();
    const Range rows = draw_range();
    const Range columns = draw_range();
    ASSERT_EQ(window.cuts(rows, columns),
              count_pairs(window, rows, columns) < rows.size() * columns.size())
        << "round " << round;
  }
}

TEST_F(WindowMaskTest, CountsTheColumnsThatARowSeesFromAnyOrigin) {
  for (int round = 0; round < kRounds; ++round) {
    const WindowMask window = draw_window();
    const int row = draw_range().begin;
    const int origin = draw_range().begin;
    for (int column = origin; column < 0; ++column) {
      ASSERT_EQ(contains(window.columns_seen(row, origin), column - origin),
                sees(window, row, column))
          << "round " << round;
    }
  }
}

TEST_F(WindowMaskTest, HasTheSamePairsWhenTransposed) {
  for (int round = 0; round < kRounds; ++round) {
    const WindowMask window = draw_window();
    const Range queries = draw_range();
    const Range keys = draw_range();
    ASSERT_EQ(count_pairs(window.transposed(), keys, queries), count_pairs(window, queries, keys));
  }
}

TEST_F(WindowMaskTest, CutsOnlyTheDiagonalIfCausal) {
  const WindowMask causal{WindowMask::kUnbounded, 0};
  const auto tile = [](int index) {
    return Range{first_position(index, kWorkTileRows), first_position(index - 1, kWorkTileRows)};
  };
  EXPECT_EQ(causal.tiles_seen(tile(2), 1000, kWorkTileRows).begin, 2);
  EXPECT_TRUE(causal.cuts(tile(2), tile(2)));
  EXPECT_FALSE(causal.cuts(tile(2), tile(3)));
}

// A work tile may begin before its sequence.
TEST_F(WindowMaskTest, SpansTheLongestSequencesWithoutOverflow) {
  const WindowMask all{WindowMask::kUnbounded, WindowMask::kUnbounded};
  const Range ends[]{{-kMaxLength - kWorkTileRows, -kMaxLength}, {-kWorkTileRows, 0}};
  for (const Range rows : ends) {
    const Range tiles = all.tiles_seen(rows, kMaxLength, kTileRows);
    EXPECT_EQ(tiles.begin, 0);
    EXPECT_EQ(tiles.end, ceil_div(kMaxLength, kTileRows));
    for (const Range columns : ends) {
      EXPECT_FALSE(all.cuts(rows, columns));
      for (const int row : {rows.begin, rows.end - 1}) {
        const Range seen = all.columns_seen(row, columns.begin);
        EXPECT_LE(seen.begin, 0);
        EXPECT_GE(seen.end, kWorkTileRows);
      }
    }
  }
}

}  // namespace
}  // namespace freenorm::detail
