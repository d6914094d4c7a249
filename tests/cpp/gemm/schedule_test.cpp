// The properties of a schedule that keep a kernel from hanging or missing a tile.
#include "gemm/schedule.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <vector>

namespace freenorm::detail {
namespace {

std::vector<TileSchedule> random_schedules() {
  std::mt19937 random(0);
  const auto up_to = [&](int most) { return std::uniform_int_distribution(1, most)(random); };
  std::vector<TileSchedule> schedules;
  for (int i = 0; i < 500; ++i) {
    const int row_tiles = up_to(70);
    const int columns = up_to(8);
    schedules.push_back(
        {row_tiles, columns, up_to(row_tiles), columns, columns, ClusterAxis::kColumns});
    const int stack = up_to(2);
    const int wave = stack * up_to(ceil_div(row_tiles, stack));
    const int wide = up_to(40);
    schedules.push_back({row_tiles, wide, wave, wide, stack, ClusterAxis::kRows});
    schedules.push_back({row_tiles, wide, wave, up_to(wide), stack, ClusterAxis::kRows});
  }
  return schedules;
}

TEST(TileSchedule, VisitsEveryTileOnce) {
  for (const TileSchedule& schedule : random_schedules()) {
    const int rows = round_up(schedule.row_tiles, schedule.stack_height());
    std::vector<std::vector<int>> visits(rows, std::vector<int>(schedule.column_tiles));
    for (int cta = 0; cta < schedule.ctas(); ++cta) {
      const Assignment work = schedule.assignment(cta);
      TileIndex iteration{};
      for (int index = 0; index < work.tiles; ++index, iteration = work.after(iteration)) {
        const TileIndex tile = work.at(iteration);
        const TileIndex next = work.at(work.after(iteration));
        ++visits.at(tile.row).at(tile.column);
        ASSERT_EQ(work.ends_row(tile), next.row != tile.row);
        ASSERT_EQ(work.keeps_column(), next.column == tile.column);
      }
    }
    for (const auto& row : visits) {
      ASSERT_EQ(std::ranges::count(row, 1), schedule.column_tiles);
    }
  }
}

TEST(TileSchedule, AClusterSharesAnOperandAndAgreesOnTheNumberOfTiles) {
  for (const TileSchedule& schedule : random_schedules()) {
    ASSERT_EQ(schedule.ctas() % schedule.cluster_size, 0);
    for (int cta = 0; cta < schedule.ctas(); ++cta) {
      const int rank = cta % schedule.cluster_size;
      const Assignment work = schedule.assignment(cta);
      const Assignment leader = schedule.assignment(cta - rank);
      const bool stacked = schedule.cluster_axis == ClusterAxis::kRows;
      ASSERT_EQ(work.tiles, leader.tiles);
      ASSERT_EQ(work.first.column, stacked ? leader.first.column : rank);
      ASSERT_EQ(work.first.row, leader.first.row + (stacked ? rank : 0));
    }
  }
}

TEST(TileSchedule, PeersAgreeOnTheNumberOfExchanges) {
  for (const TileSchedule& schedule : random_schedules()) {
    if (schedule.wave_width < schedule.column_tiles) {
      continue;
    }
    std::vector<int> tiles(schedule.wave_height);
    for (int cta = 0; cta < schedule.ctas(); ++cta) {
      const Assignment work = schedule.assignment(cta);
      int& agreed = tiles.at(work.first.row);
      ASSERT_GT(work.tiles, 0);
      ASSERT_TRUE(agreed == 0 || agreed == work.tiles);
      agreed = work.tiles;
    }
  }
}

}  // namespace
}  // namespace freenorm::detail
