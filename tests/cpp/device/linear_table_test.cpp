// Each column of tiles belongs to one linear.
#include "device/linear_table.h"

#include <gtest/gtest.h>

#include <array>
#include <random>
#include <vector>

#include "freenorm/views.h"

namespace freenorm::detail {
namespace {

void expect_tiles_in_order(const std::vector<std::int64_t>& widths, int tile_columns) {
  const LinearTable table(widths, tile_columns);
  int tile = 0;
  for (std::size_t linear = 0; linear < widths.size(); ++linear) {
    for (int column = 0; column < widths[linear]; column += tile_columns) {
      ASSERT_LT(tile, table.column_tiles());
      const LinearTable::Location location = table.locate(tile++);
      ASSERT_EQ(location.linear, linear);
      ASSERT_EQ(location.column_tile * tile_columns, column);
    }
    ASSERT_EQ(table.end_of(static_cast<int>(linear)), tile);
  }
  EXPECT_EQ(table.column_tiles(), tile);
}

TEST(LinearTable, EachLinearStartsANewTileAndIsCoveredInOrder) {
  std::mt19937 random(0);
  for (int trial = 0; trial < 200; ++trial) {
    std::vector<std::int64_t> widths(1 + trial % kMaxLinears);
    for (std::int64_t& width : widths) {
      width = 8 * std::uniform_int_distribution<std::int64_t>(1, 100)(random);
    }
    for (const int tile_columns : {16, 64, 192, 256}) {
      expect_tiles_in_order(widths, tile_columns);
    }
  }
}

TEST(LinearTable, AnEmptyLinearHasNoTile) { expect_tiles_in_order({0, 72, 0, 0, 8, 0}, 64); }

TEST(LinearTable, TheWidestOutputDoesNotOverflow) {
  const std::array<std::int64_t, 2> widths{kMaxExtent - 8, 8};
  const LinearTable table(widths, 16);
  ASSERT_EQ(table.column_tiles(), kMaxExtent / 16 + 1);
  EXPECT_EQ(table.locate(table.column_tiles() - 1).linear, 1);
}

}  // namespace
}  // namespace freenorm::detail
