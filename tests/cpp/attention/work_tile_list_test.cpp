// The slots hold every work tile once and in order, and no offsets lead them outside a tensor.
#include "attention/work_tile_list.h"

#include <gtest/gtest.h>

#include <array>
#include <vector>

#include "imagined_sequences.h"

namespace freenorm::detail {
namespace {

using WorkTileListTest = ImaginedSequences;

// `starts` has the first token of each sequence, and then the end of the last.
void expect_each_work_tile_once(const WorkTileList& list, const Numbers& starts) {
  SCOPED_TRACE(testing::Message() << list.sequences.count << " sequences, " << list.heads
                                  << " heads");
  ASSERT_LE(list.size(), list.capacity());
  std::vector<std::array<int, 3>> expected;
  for (int sequence = 0; sequence < list.sequences.count; ++sequence) {
    const std::int64_t length = starts[sequence + 1] - starts[sequence];
    for (int head = 0; head < list.heads; ++head) {
      for (int rank = 0; std::int64_t{rank} * kWorkTileRows < length; ++rank) {
        expected.push_back({sequence, head, rank});
      }
    }
  }
  std::vector<std::array<int, 3>> found;
  int latest = -1;
  for (int index = 0; index < list.size(); ++index) {
    const WorkTileInfo slot = list.at(index);
    if (!slot.is_valid()) {
      continue;
    }
    found.push_back({slot.sequence, slot.head, slot.rank});
    // A deterministic work tile waits for the slot just before its own.
    ASSERT_TRUE(slot.rank == 0 || latest == index - 1) << "slot " << index;
    latest = index;
    ASSERT_EQ(slot.span.token, starts.at(slot.sequence));
    ASSERT_EQ(slot.span.token + slot.span.length, starts.at(slot.sequence + 1));
    ASSERT_EQ(slot.span.entry, list.sequences.is_varlen() ? slot.span.token : slot.sequence);
  }
  ASSERT_EQ(found, expected);
}

template <class Index>
void expect_within_bounds(const std::vector<Index>& offsets, int rows, int heads) {
  const WorkTileList list{packed(offsets, rows), heads};
  ASSERT_GE(list.size(), 0);
  ASSERT_LE(list.size(), list.capacity());
  for (int index = 0; index < list.size(); ++index) {
    if (const WorkTileInfo slot = list.at(index); slot.is_valid()) {
      ASSERT_TRUE(is_below(slot.sequence, list.sequences.count));
      ASSERT_TRUE(is_below(slot.head, heads));
      ASSERT_TRUE(is_below(slot.span.entry, rows));
      ASSERT_LE(slot.span.entry + slot.span.length, rows);
      ASSERT_LE(slot.rank, index);
    }
  }
}

TEST_F(WorkTileListTest, HasAWorkTileInEverySlotOfDenseSequences) {
  for (const int count : {0, 1, 5}) {
    for (const int rows : {0, 1, 127, 128, 129, 1025}) {
      const WorkTileList list{{nullptr, false, count, rows}, 3};
      expect_each_work_tile_once(list, offsets_of(Numbers(count, rows)));
      EXPECT_EQ(list.size(), count * 3 * ceil_div(rows, kWorkTileRows));
    }
  }
}

TEST_F(WorkTileListTest, HasEachWorkTileOfVarlenSequencesOnce) {
  for (int round = 0; round < 60; ++round) {
    const Numbers offsets = draw_offsets(round % 10);
    const std::vector<std::int32_t> narrow(offsets.begin(), offsets.end());
    const std::int64_t rows = offsets.back() + draw(9);
    const Sequences sequences = round % 4 < 2 ? packed(offsets, rows) : packed(narrow, rows);
    ASSERT_NO_FATAL_FAILURE(expect_each_work_tile_once({sequences, 1 + round % 3}, offsets));
  }
}

TEST_F(WorkTileListTest, HasNoWorkTileForPaddingOrForAnEmptySequence) {
  for (const Numbers& offsets : {Numbers{0}, Numbers{300}, Numbers{300, 300, 300},
                                 Numbers{0, 0, 1, 1, 130, 130}, Numbers{255, 257, 257, 600}}) {
    expect_each_work_tile_once({packed(offsets, 600), 2}, offsets);
  }
}

TEST_F(WorkTileListTest, StaysWithinItsTensorWhateverTheOffsets) {
  for (int round = 0; round < 200; ++round) {
    const int rows = draw(13);
    const int heads = 1 + round % 3;
    expect_within_bounds(wild_offsets<std::int32_t>(rows, random_), rows, heads);
    expect_within_bounds(wild_offsets<std::int64_t>(rows, random_), rows, heads);
  }
}

TEST_F(WorkTileListTest, ReachesTheLastWorkTileOfTheLongestTensor) {
  const Numbers offsets{0, 5, kMaxLength};
  const WorkTileList list{packed(offsets, kMaxLength), 2};
  const WorkTileInfo last = list.at(list.size() - 2);  // The slot after it is the spare one.
  ASSERT_TRUE(last.is_valid());
  EXPECT_EQ(last.head, 1);
  EXPECT_EQ(last.span.positions(last.rank).begin, 5 - kMaxLength);
}

TEST(Span, LaysItsTilesFromTheEndOfItsSequence) {
  for (const int length : {0, 1, 127, 128, 129, 1025}) {
    const Span span{0, 0, length};
    int reached = 0;
    for (int tile = 0; tile < span.work_tiles(); ++tile) {
      const Range positions = span.positions(tile);
      ASSERT_EQ(positions.end, reached);
      ASSERT_EQ(positions.size(), std::min(kWorkTileRows, length + reached));
      reached = positions.begin;
    }
    EXPECT_EQ(reached, -length);
  }
}

}  // namespace
}  // namespace freenorm::detail
