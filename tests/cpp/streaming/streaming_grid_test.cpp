// A streaming grid covers its matrix, with CTAs that the hardware can launch.
#include "streaming/streaming_grid.h"

#include <gtest/gtest.h>

#include <utility>
#include <vector>

#include "../host/imagined_devices.h"
#include "../support/log_uniform.h"
#include "freenorm/views.h"

namespace freenorm::detail {
namespace {

using enum Access;

struct Case {
  std::int64_t rows;
  std::int64_t columns;
  int sm_count;
  StreamingGrid shape;
};

std::vector<std::pair<std::int64_t, std::int64_t>> random_extents() {
  std::vector<std::pair<std::int64_t, std::int64_t>> extents{
      {1, 1}, {1, kMaxExtent}, {kMaxExtent, 1}, {kMaxExtent, kMaxExtent}};
  std::mt19937 random(0);
  for (int i = 0; i < 2000; ++i) {
    const std::int64_t rows = log_uniform(30, random);
    extents.emplace_back(rows, log_uniform(30, random));
  }
  // Covers every size of row group, on either side of each boundary, in up to three segments.
  for (int columns = 8; columns <= 3 * kMaxThreadsPerRow * StreamingGrid::thread_columns(kChunks);
       columns += 8) {
    extents.emplace_back(log_uniform(20, random), columns);
    extents.emplace_back(log_uniform(20, random), columns + 1);
  }
  return extents;
}

template <class Check>
void for_each_case(Check check) {
  for (const auto& [rows, columns] : random_extents()) {
    for (const Access access : {kElements, kChunks}) {
      for (const int sm_count : {1, 16, 132, 1024}) {
        check(Case{rows, columns, sm_count, StreamingGrid::of(rows, columns, access, sm_count)});
        ASSERT_FALSE(testing::Test::HasFailure())
            << rows << " x " << columns << (access == kChunks ? " in chunks" : "") << " on "
            << sm_count;
      }
    }
  }
}

TEST(StreamingGrid, SegmentsCoverTheColumnsAndNoneIsEmpty) {
  for_each_case([](const Case& each) {
    const std::int64_t width = each.shape.segment_columns();
    EXPECT_GE(each.shape.segments * width, each.columns);
    EXPECT_LT((each.shape.segments - 1) * width, each.columns);
  });
}

TEST(StreamingGrid, SplitsARowOnlyIfNoRowGroupCanHoldIt) {
  for_each_case([](const Case& each) {
    const int widest = kMaxThreadsPerRow * StreamingGrid::thread_columns(each.shape.access);
    EXPECT_EQ(each.shape.segments > 1, each.columns > widest);
  });
}

TEST(StreamingGrid, EveryPartHasRowsAndAllFitOnTheDeviceAtOnce) {
  for_each_case([](const Case& each) {
    const StreamingGrid& shape = each.shape;
    EXPECT_GE(shape.parts(), 1);
    EXPECT_LT((shape.ctas_down - 1) * shape.row_groups, each.rows);
    EXPECT_LT(std::int64_t{shape.parts() - 1} * shape.row_groups, each.rows);
    EXPECT_TRUE(shape.ctas_down == 1 || shape.ctas_down * shape.segments <= each.sm_count);
  });
}

TEST(StreamingGrid, ACtaHasSeveralPartsOnlyIfEachIsLargeAndAnotherCtaCouldTakeIt) {
  for_each_case([](const Case& each) {
    const StreamingGrid& shape = each.shape;
    EXPECT_TRUE(1 <= shape.parts_per_cta && shape.parts_per_cta <= 8);
    EXPECT_TRUE(shape.parts_per_cta == 1 ||
                (shape.ctas_down > 1 && each.rows >= std::int64_t{48} * shape.parts()));
  });
  EXPECT_EQ(StreamingGrid::of(4096, 1024, kChunks, 132).parts_per_cta, 1);
  EXPECT_EQ(StreamingGrid::of(262144, 1024, kChunks, 132).parts_per_cta, 4);
  EXPECT_EQ(StreamingGrid::of(1 << 24, 1024, kChunks, 132).parts_per_cta, 8);
}

TEST(StreamingGrid, HasAQueueForEachClusterAndAKindForEachRangeOfColumns) {
  for (const auto& [rows, columns] : random_extents()) {
    for (const DeviceFacts& device : {kA100, kH200}) {
      const StreamingGrid shape =
          StreamingGrid::of(rows, columns, kChunks, device.sm_count, device.resident_clusters);
      const WorkQueues queues = shape.queues();
      ASSERT_EQ(queues.ctas(), shape.ctas_down * shape.segments);
      ASSERT_EQ(queues.cluster_size, shape.in_clusters ? shape.segments : 1);
      ASSERT_FALSE(queues.forms_groups());
      ASSERT_EQ(queues.kinds * queues.group_size, shape.segments);
      ASSERT_EQ(queues.has_claims, shape.parts_per_cta > 1);
    }
  }
}

TEST(StreamingGrid, TakesAllRowsAtOnceOrFillsTheDevice) {
  for_each_case([](const Case& each) {
    const StreamingGrid& shape = each.shape;
    EXPECT_TRUE(std::int64_t{shape.ctas_down} * shape.row_groups >= each.rows ||
                (shape.ctas_down + 1) * shape.segments > each.sm_count);
  });
}

TEST(StreamingGrid, ARowGroupIsAPowerOfTwoWithinAWarpOrElseWholeHalfWarps) {
  for_each_case([](const Case& each) {
    const int threads_per_row = each.shape.threads_per_row;
    ASSERT_GE(threads_per_row, 4);
    EXPECT_EQ(
        threads_per_row <= kWarpSize ? kWarpSize % threads_per_row : threads_per_row % kHalfWarp,
        0);
    // Half a warp adds up the sums of a row group's halves.
    EXPECT_TRUE(threads_per_row % kWarpSize == 0 || threads_per_row / kHalfWarp <= kHalfWarp);
  });
}

TEST(StreamingGrid, ACtaIsWholeWarpsWithABarrierForEachRowGroupThatNeedsOne) {
  constexpr int kRowGroupBarriers = 15;  // Of the hardware's 16, the whole CTA has one.
  for_each_case([](const Case& each) {
    const StreamingGrid& shape = each.shape;
    EXPECT_GE(shape.row_groups, 1);
    EXPECT_LE(shape.threads_per_row * shape.row_groups, 512);
    EXPECT_EQ(shape.threads_per_row * shape.row_groups % kWarpSize, 0);
    EXPECT_TRUE(shape.threads_per_row <= kWarpSize || shape.row_groups <= kRowGroupBarriers);
  });
}

TEST(StreamingGrid, RowGroupsShareAWarpOnlyIfThatMakesRoomForMore) {
  EXPECT_EQ(StreamingGrid::of(1000, 768, kChunks, 132).threads_per_row, 48);
  EXPECT_EQ(StreamingGrid::of(1000, 2304, kChunks, 132).threads_per_row, 160);
}

TEST(StreamingGrid, AClusterIsUpToFourSegmentsOfWholeWarpsThatCoverTheRow) {
  for (int columns = 8; columns <= 40000; columns += 8) {
    const StreamingGrid shape =
        StreamingGrid::of(1000, columns, kChunks, 132, kH200.resident_clusters);
    const bool gains = 8192 < columns && columns <= 32768;
    ASSERT_EQ(shape.in_clusters, gains) << columns;
    EXPECT_EQ(shape.takes_two_passes(), columns > 32768);
    EXPECT_GE(shape.segments * shape.segment_columns(), columns);
    EXPECT_TRUE(!gains || (shape.segments <= 4 && shape.threads_per_row % kWarpSize == 0));
  }
}

TEST(StreamingGrid, HasAsManyClustersAsFitOrElseTakesTwoPasses) {
  for (const DeviceFacts& device : kHoppers) {
    for (const int segments : {2, 3, 4}) {
      const int fit = device.resident_clusters.at(segments);
      const StreamingGrid shape = StreamingGrid::of(1000, std::int64_t{8192} * segments, kChunks,
                                                    device.sm_count, device.resident_clusters);
      EXPECT_EQ(shape.takes_two_passes(), fit == 0);
      EXPECT_EQ(shape.ctas_down, fit > 0 ? fit : device.sm_count / segments);
    }
  }
}

TEST(StreamingGrid, EachPartHasRoomForEveryColumn) {
  for_each_case([](const Case& each) {
    EXPECT_GE(each.shape.parts_bytes(), each.shape.parts() * each.columns * 4);
  });
}

void expect_ragged_rows_suit(const StreamingGrid& shape, std::int64_t rows, std::int64_t columns) {
  const std::int64_t chunked = chunked_columns(kRagged, columns);
  const std::int64_t width = shape.segment_columns();
  EXPECT_TRUE((shape.segments - 1) * width < chunked && chunked <= shape.segments * width);
  EXPECT_GE(shape.part_columns(), columns);
  EXPECT_GE(shape.threads_per_row, kLooseSlots);
  EXPECT_TRUE(shape.segments == 1 || shape.row_groups == 1);
  const std::int64_t increment = std::int64_t{shape.parts()} * shape.row_groups;
  EXPECT_TRUE(increment % 8 == 0 || increment >= rows) << "a thread would change its columns";
}

TEST(StreamingGrid, AThreadKeepsItsColumnsOfRaggedRowsUnlessThereAreTooFewSms) {
  for (const auto& [rows, columns] : random_extents()) {
    if (columns < kFewestRaggedColumns || columns % 8 == 0) {
      continue;
    }
    for (const DeviceFacts& device : {kH200, kA100, kFewSms, kGreen16, kH200.with_sm_count(1)}) {
      const StreamingGrid shape =
          StreamingGrid::of(rows, columns, kRagged, device.sm_count, device.resident_clusters);
      EXPECT_GE(shape.parts(), 1);
      if (shape.access == kRagged) {
        expect_ragged_rows_suit(shape, rows, columns);
      } else {
        EXPECT_EQ(shape.access, kElements);
        EXPECT_LT(device.sm_count, 8 * ceil_div<std::int64_t>(columns, 8192));
      }
      ASSERT_FALSE(HasFailure()) << rows << " x " << columns << " on " << device.sm_count;
    }
  }
}

TEST(StreamingGrid, AnEmptyMatrixHasNoParts) {
  for (const StreamingGrid& shape :
       {StreamingGrid::of(0, 0, kChunks, 132), StreamingGrid::of(0, kMaxExtent, kElements, 132),
        StreamingGrid::of(kMaxExtent, 0, kChunks, 132)}) {
    EXPECT_EQ(shape.parts(), 0);
    EXPECT_EQ(shape.queues().bytes(), 0);
    EXPECT_EQ(shape.parts_bytes(), 0);
    EXPECT_GE(shape.segments, 1);
  }
}

}  // namespace
}  // namespace freenorm::detail
