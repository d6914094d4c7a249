// Swapping groups, and rotating each unit by the gathered angles, is RoPE.
#include "heads/tile_order.h"

#include <gtest/gtest.h>

#include <random>

#include "exact_rope.h"

namespace freenorm::detail {
namespace {

// What a quad of the epilogue does to one row of a head.
Row rotated_in_units(const Row& head, const HeadLayout& layout, const ExactAngles& angles) {
  const auto swapped = [&](const Row& row) {
    Row result(layout.size);
    for (int place = 0; place < layout.size; ++place) {
      result[place] = row.at(swapped_column(layout, place));
    }
    return result;
  };
  Row values = swapped(head);
  for (int unit = 0; unit < rotary_units(layout); ++unit) {
    for (int lane = 0; lane < 4; ++lane) {
      for (int i = 0; i < kLaneAngles; ++i) {
        const int first = unit * kUnitColumns + 2 * lane;
        const int a = layout.is_interleaved ? first + 8 * i : first + i / 2 * 8 + i % 2;
        const int b = a + (layout.is_interleaved ? 1 : kUnitColumns / 2);
        if (const int column = angle_column(layout, unit, lane, i); column >= 0) {
          auto x = static_cast<float>(values.at(a));
          auto y = static_cast<float>(values.at(b));
          rotate_pair(x, y, static_cast<float>(angles.cos.at(column)),
                      static_cast<float>(angles.sin.at(column)));
          values[a] = x;
          values[b] = y;
        }
      }
    }
  }
  return swapped(values);
}

TEST(TileOrder, RotatesEveryLayoutThatSuitsTiles) {
  std::mt19937 random(0);
  const auto integers = [&](int size) {  // Their arithmetic is exact.
    Row row(size);
    std::ranges::generate(row, [&] { return static_cast<double>(random() % 1000); });
    return row;
  };
  int layouts = 0;
  for (int size = 2; size <= 512; size += 2) {
    for (int rotary_size = 0; rotary_size <= size; rotary_size += 2) {
      for (const bool is_interleaved : {false, true}) {
        if (const HeadLayout layout{size, rotary_size, is_interleaved}; suits_tiles(layout)) {
          const Row head = integers(size);
          const ExactAngles angles{integers(rotary_size / 2), integers(rotary_size / 2),
                                   is_interleaved};
          ASSERT_EQ(rotated_in_units(head, layout, angles), angles.rotated(head))
              << size << " " << rotary_size << " " << is_interleaved;
          ++layouts;
        }
      }
    }
  }
  EXPECT_EQ(layouts, (33 + 65 + 129) + (4 + 5 + 6));
}

TEST(TileOrder, TakesHalvesAndQuartersOfEachHead) {
  for (const int size : {64, 128, 256}) {
    for (const int rotary_size : {size, size / 2, size / 4}) {
      EXPECT_TRUE(suits_tiles({size, rotary_size}));
    }
    EXPECT_FALSE(suits_tiles({size, size / 4 * 3}));
  }
}

TEST(TileOrder, ARowFindsTheAnglesOfItsOwnPosition) {
  for (const int period : {1, 16, 24, 48, 100, 960}) {
    for (const int rows : {1, 16, 47, 48, 960}) {
      const int gathered_rows = angle_blocks(rows, period) * kWarpRows;
      EXPECT_LE(angle_blocks(rows, period), angle_blocks(rows + 1, period));
      for (int row = 0; row < rows; ++row) {
        ASSERT_EQ(row % gathered_rows % period, row % period);
      }
    }
  }
  EXPECT_EQ(angle_blocks(16384, 2048), 2048 / kWarpRows);
}

}  // namespace
}  // namespace freenorm::detail
