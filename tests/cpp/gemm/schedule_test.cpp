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
    schedules.push_back({row_tiles, columns, up_to(row_tiles), columns, columns,
                         ClusterAxis::kColumns, true, up_to(5)});
    const int stack = up_to(2);
    const int wave = stack * up_to(ceil_div(row_tiles, stack));
    const int wide = up_to(40);
    schedules.push_back({row_tiles, wide, wave, wide, stack, ClusterAxis::kRows, true, up_to(5)});
    schedules.push_back(
        {row_tiles, wide, wave, up_to(wide), stack, ClusterAxis::kRows, false, up_to(20)});
  }
  return schedules;
}

// The tiles that the CTA in `seat` computes for a unit of work.
std::vector<TileIndex> tiles_of(const TileSchedule& schedule, WorkUnit unit, int seat) {
  const Assignment share = schedule.share_of(unit.queue, seat);
  const int first = unit.position * schedule.unit_tiles;
  std::vector<TileIndex> tiles;
  for (int index = first; index < std::min(first + schedule.unit_tiles, share.tiles); ++index) {
    tiles.push_back(share.at(index));
  }
  return tiles;
}

TEST(TileSchedule, TheUnitsOfAllQueuesHaveEveryTileOnceWhoeverClaimsThem) {
  std::mt19937 random(0);
  for (const TileSchedule& schedule : random_schedules()) {
    const WorkQueues queues = schedule.queues();
    ASSERT_EQ(queues.ctas(), schedule.ctas());
    const int rows = round_up(schedule.row_tiles, schedule.stack_height());
    std::vector<std::vector<int>> visits(rows, std::vector<int>(schedule.column_tiles));
    for (int queue = 0; queue < queues.count(); ++queue) {
      for (int position = 0; position < schedule.units(queue); ++position) {
        const int claimant = std::uniform_int_distribution(0, queues.groups - 1)(random);
        for (int rank = 0; rank < queues.group_size; ++rank) {
          const auto tiles =
              tiles_of(schedule, {queue, position, 0}, claimant * queues.group_size + rank);
          ASSERT_FALSE(tiles.empty());
          for (const TileIndex tile : tiles) {
            ++visits.at(tile.row).at(tile.column);
          }
        }
      }
    }
    for (const auto& row : visits) {
      ASSERT_EQ(std::ranges::count(row, 1), schedule.column_tiles);
    }
  }
}

TEST(TileSchedule, EveryQueueHasAFirstUnitAndAnyMoreAreClaimed) {
  for (const TileSchedule& schedule : random_schedules()) {
    const WorkQueues queues = schedule.queues();
    int longest = 0;
    for (int queue = 0; queue < queues.count(); ++queue) {
      ASSERT_GE(schedule.units(queue), 1);
      longest = std::max(longest, schedule.units(queue));
    }
    ASSERT_EQ(queues.has_claims, longest > 1);
  }
}

// So its mailbox, its peers and its terms of the columns stay the same.
TEST(TileSchedule, ACtaThatSharesRowsKeepsItsColumnInEveryQueue) {
  for (const TileSchedule& schedule : random_schedules()) {
    for (int seat = 0; schedule.shares_rows && seat < schedule.ctas(); ++seat) {
      const Assignment own = schedule.assignment(seat);
      for (int queue = 0; queue < schedule.queues().count(); ++queue) {
        const Assignment share = schedule.share_of(queue, seat);
        ASSERT_EQ(share.across, 1);
        ASSERT_EQ(share.first.column, own.first.column);
        ASSERT_EQ(share.first.row,
                  queue * schedule.stack_height() + seat % schedule.stack_height());
      }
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
