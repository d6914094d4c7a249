// A sweep covers its matrix, with blocks that the hardware can launch.
#include "streaming/streaming_grid.h"

#include <gtest/gtest.h>

#include <utility>
#include <vector>

#include "../support/log_uniform.h"
#include "freenorm/views.h"

namespace freenorm::detail {
namespace {

struct Sweep {
  std::int64_t rows;
  std::int64_t columns;
  int sm_count;
  SweepShape shape;
};

std::vector<std::pair<std::int64_t, std::int64_t>> random_extents() {
  std::vector<std::pair<std::int64_t, std::int64_t>> extents{
      {1, 1}, {1, kMaxExtent}, {kMaxExtent, 1}, {kMaxExtent, kMaxExtent}};
  std::mt19937 random(0);
  for (int i = 0; i < 2000; ++i) {
    const std::int64_t rows = log_uniform(30, random);
    extents.emplace_back(rows, log_uniform(30, random));
  }
  // Every size of team, on either side of each step, in up to three segments.
  for (int columns = 8; columns <= 3 * kMaxTeam * SweepShape::thread_columns(true); columns += 8) {
    extents.emplace_back(log_uniform(20, random), columns);
    extents.emplace_back(log_uniform(20, random), columns + 1);
  }
  return extents;
}

template <class Check>
void for_each_sweep(Check check) {
  for (const auto& [rows, columns] : random_extents()) {
    for (const bool in_chunks : {false, true}) {
      for (const int sm_count : {1, 16, 132, 1024}) {
        check(Sweep{rows, columns, sm_count, SweepShape::of(rows, columns, in_chunks, sm_count)});
        ASSERT_FALSE(testing::Test::HasFailure())
            << rows << " x " << columns << (in_chunks ? " in chunks" : "") << " on " << sm_count;
      }
    }
  }
}

TEST(SweepShape, SegmentsCoverTheColumnsAndNoneIsEmpty) {
  for_each_sweep([](const Sweep& sweep) {
    const std::int64_t width = sweep.shape.segment_columns();
    EXPECT_GE(sweep.shape.segments * width, sweep.columns);
    EXPECT_LT((sweep.shape.segments - 1) * width, sweep.columns);
  });
}

TEST(SweepShape, SplitsARowOnlyIfNoTeamCanHoldIt) {
  for_each_sweep([](const Sweep& sweep) {
    const int widest = kMaxTeam * SweepShape::thread_columns(sweep.shape.in_chunks);
    EXPECT_EQ(sweep.shape.segments > 1, sweep.columns > widest);
  });
}

TEST(SweepShape, EveryPartHasRowsAndAllFitOnTheDeviceAtOnce) {
  for_each_sweep([](const Sweep& sweep) {
    const SweepShape& shape = sweep.shape;
    EXPECT_GE(shape.parts, 1);
    EXPECT_LT((shape.parts - 1) * shape.teams, sweep.rows);
    EXPECT_TRUE(shape.parts == 1 || shape.parts * shape.segments <= sweep.sm_count);
  });
}

TEST(SweepShape, TakesAllRowsAtOnceOrFillsTheDevice) {
  for_each_sweep([](const Sweep& sweep) {
    const SweepShape& shape = sweep.shape;
    EXPECT_TRUE(std::int64_t{shape.parts} * shape.teams >= sweep.rows ||
                (shape.parts + 1) * shape.segments > sweep.sm_count);
  });
}

TEST(SweepShape, ATeamIsAPowerOfTwoWithinAWarpOrElseWholeHalfWarps) {
  for_each_sweep([](const Sweep& sweep) {
    const int team = sweep.shape.team;
    ASSERT_GE(team, 4);
    EXPECT_EQ(team <= kWarpSize ? kWarpSize % team : team % kHalfWarp, 0);
    // Half a warp adds up the sums of a team's halves.
    EXPECT_TRUE(team % kWarpSize == 0 || team / kHalfWarp <= kHalfWarp);
  });
}

TEST(SweepShape, ABlockIsWholeWarpsWithABarrierForEachTeamThatNeedsOne) {
  constexpr int kTeamBarriers = 15;  // Of the hardware's 16, the whole block has one.
  for_each_sweep([](const Sweep& sweep) {
    const SweepShape& shape = sweep.shape;
    EXPECT_GE(shape.teams, 1);
    EXPECT_LE(shape.team * shape.teams, 512);
    EXPECT_EQ(shape.team * shape.teams % kWarpSize, 0);
    EXPECT_TRUE(shape.team <= kWarpSize || shape.teams <= kTeamBarriers);
  });
}

TEST(SweepShape, TeamsShareAWarpOnlyIfThatMakesRoomForMore) {
  EXPECT_EQ(SweepShape::of(1000, 768, true, 132).team, 48);
  EXPECT_EQ(SweepShape::of(1000, 2304, true, 132).team, 160);
}

TEST(SweepShape, AClusterIsTwoSegmentsOfWholeWarpsThatCoverTheRow) {
  for (int columns = 8; columns <= 20000; columns += 8) {
    const SweepShape shape = SweepShape::of(1000, columns, true, 132, true);
    const bool gains = 8192 < columns && columns <= 16384;
    ASSERT_EQ(shape.in_clusters, gains) << columns;
    EXPECT_EQ(shape.takes_two_passes(), columns > 16384);
    EXPECT_GE(shape.segments * shape.segment_columns(), columns);
    EXPECT_TRUE(!gains || (shape.segments == 2 && shape.team % kWarpSize == 0));
  }
}

TEST(SweepShape, EachPartHasRoomForEveryColumn) {
  for_each_sweep([](const Sweep& sweep) {
    EXPECT_GE(sweep.shape.parts_bytes(), sweep.shape.parts * sweep.columns * 4);
  });
}

TEST(SweepShape, AnEmptyMatrixHasNoParts) {
  for (const SweepShape& shape :
       {SweepShape::of(0, 0, true, 132), SweepShape::of(0, kMaxExtent, false, 132),
        SweepShape::of(kMaxExtent, 0, true, 132)}) {
    EXPECT_EQ(shape.parts, 0);
    EXPECT_EQ(shape.parts_bytes(), 0);
    EXPECT_GE(shape.segments, 1);
  }
}

}  // namespace
}  // namespace freenorm::detail
