// The streaming kernels' threads cover each head once, and keep each pair together.
#include "heads/slice_layout.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <random>
#include <vector>

#include "exact_rope.h"

namespace freenorm::detail {
namespace {

template <class Check>
void for_each_layout(Check check) {
  for (const int size : {2, 6, 16, 18, 64, 72, 80, 96, 128, 256, 520, 4096}) {
    for (int rotary_size = 0; rotary_size <= size; rotary_size += size > 256 ? size / 4 : 2) {
      for (const bool is_interleaved : {false, true}) {
        SCOPED_TRACE(testing::Message() << size << " " << rotary_size << " " << is_interleaved);
        check(HeadLayout{size, rotary_size, is_interleaved});
      }
    }
  }
}

TEST(SliceLayout, EachColumnIsInOneSlice) {
  for_each_layout([](const HeadLayout& layout) {
    std::vector<int> counts(layout.size);
    for (int slice = 0; slice < head_group_size(layout.size); ++slice) {
      for (int element = 0; element < kSliceElements; ++element) {
        if (const int column = slice_column(layout, slice, element); column != -1) {
          ++counts.at(column);
        }
      }
    }
    EXPECT_EQ(counts, std::vector(layout.size, 1));
    EXPECT_EQ(slice_column(layout, 0, 0), 0);
  });
}

TEST(SliceLayout, EachAngleHasItsPairInOneSlice) {
  for_each_layout([](const HeadLayout& layout) {
    for (int angle = 0; angle < layout.rotary_size / 2; ++angle) {
      const auto [a, b] = pair_of(angle % kSlicePairs, kSlicePairs, layout.is_interleaved);
      const int slice = angle / kSlicePairs;
      ASSERT_EQ(std::pair(slice_column(layout, slice, a), slice_column(layout, slice, b)),
                pair_of(angle, layout.rotary_size / 2, layout.is_interleaved));
    }
  });
}

TEST(SliceLayout, WholeSlicesAreAlignedChunks) {
  for_each_layout([](const HeadLayout& layout) {
    const int slices = has_whole_slices(layout) ? ceil_div(layout.size, kSliceElements) : 0;
    for (int slice = 0; slice < slices; ++slice) {
      const int elements = std::min(kSliceElements, layout.size - slice * kSliceElements);
      for (int element = 0; element < elements; ++element) {
        const int first = slice_column(layout, slice, element - element % kSlicePairs);
        ASSERT_EQ(first % kSlicePairs, 0);
        ASSERT_EQ(slice_column(layout, slice, element), first + element % kSlicePairs);
      }
    }
  });
}

TEST(SliceLayout, AnInterleavedHeadMayEndInHalfASlice) {
  EXPECT_TRUE(has_whole_slices({72, 0, true}));
  EXPECT_FALSE(has_whole_slices({72, 0, false}));
  EXPECT_FALSE(has_whole_slices({72, 72, true}));
}

TEST(HeadGrid, EachHeadOfEachStripeHasOneGroup) {
  std::mt19937 random(0);
  for (int trial = 0; trial < 40; ++trial) {
    const int size = 2 << random() % 12;
    const int heads = 1 + static_cast<int>(random() % 50);
    const int rows = 1 + static_cast<int>(random() % 3000);
    const HeadGrid grid = HeadGrid::for_sums(size, heads, rows);
    ASSERT_TRUE(1 <= grid.stripes && grid.stripes <= rows);
    std::vector<int> counts(static_cast<std::size_t>(grid.stripes) * heads);
    for (int cta = 0; cta < grid.ctas(); ++cta) {
      for (int group = 0; group < grid.groups_per_cta(); ++group) {
        const auto [stripe, head] = grid.place(cta, group);
        ASSERT_LT(head, heads);
        if (stripe < grid.stripes) {
          ++counts[stripe * heads + head];
        }
      }
    }
    EXPECT_EQ(counts, std::vector(counts.size(), 1));
  }
}

TEST(RopeTables, RowsRepeatFromTheCallsFirst) {
  const RopeTables tables{.cos = {.rows = 5}, .period = 5, .first_row = 13};
  EXPECT_EQ(tables.row_for(0), 3);
  EXPECT_EQ(tables.row_for(2), 0);
}

TEST(RopeTables, APositionOutsideTheTablesHasNoRow) {
  const std::array<std::int64_t, 4> wide{4, 5, -1, (std::int64_t{1} << 32) + 1};
  const std::array<std::int32_t, 4> narrow{4, 5, -1, INT32_MIN};
  for (const Positions positions : {Positions{wide.data(), IndexType::kInt64, 4},
                                    Positions{narrow.data(), IndexType::kInt32, 4}}) {
    const RopeTables tables{.cos = {.rows = 5}, .positions = positions, .period = 4};
    EXPECT_EQ(tables.row_for(4), 4);
    for (const unsigned row : {1, 2, 3}) {
      EXPECT_EQ(tables.row_for(row), -1);
    }
  }
}

}  // namespace
}  // namespace freenorm::detail
