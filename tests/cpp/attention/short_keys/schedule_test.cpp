// The slices take every tile once, and the queues about as much each, whatever the lengths.
#include "attention/short_keys/schedule.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <limits>
#include <numeric>
#include <random>
#include <vector>

#include "../../support/log_uniform.h"
#include "../imagined_sequences.h"
#include "segments.h"

namespace freenorm::detail {
namespace {

using AttentionScheduleTest = ImaginedSequences;

// The rows of its batch entry that a sequence has.
struct Bounds {
  std::int64_t begin;
  std::int64_t end;
};

// Taken slice by slice, the segments of a sequence must follow each other from its start to its
// end. A stretch has at most one of them.
void expect_exact_cover(const AttentionSchedule& schedule, const std::vector<Bounds>& sequences) {
  SCOPED_TRACE(describe(schedule));
  std::vector<Bounds> left = sequences;
  for (const Segments& segments : segments_by_stretch(schedule)) {
    int previous = -1;
    for (const SequenceSegment& segment : segments) {
      const Bounds whole = sequences.at(segment.sequence);
      ASSERT_GT(segment.sequence, previous);
      ASSERT_EQ(segment.begin, left[segment.sequence].begin);
      ASSERT_LT(segment.begin, segment.end);
      ASSERT_EQ(segment.tag.starts_sequence(), segment.begin == whole.begin);
      ASSERT_EQ(segment.tag.ends_sequence(), segment.end == whole.end);
      const std::int64_t tiles_end = segment.begin + std::int64_t{segment.tiles()} * kTileRows;
      ASSERT_EQ(segment.end, std::min(tiles_end, whole.end));
      ASSERT_LT(tiles_end - segment.end, kTileRows);
      left[segment.sequence].begin = segment.end;
      previous = segment.sequence;
    }
  }
  for (const Bounds& rest : left) {
    ASSERT_EQ(rest.begin, rest.end);
  }
}

void expect_dense_cover(int count, int rows, int peer_groups, int gap) {
  for (const auto& schedule : divisions_of({{nullptr, false, count, rows}, peer_groups, gap})) {
    expect_exact_cover(schedule, std::vector(count, Bounds{0, rows}));
  }
}

void expect_varlen_cover(const Numbers& offsets, std::int64_t rows, int peer_groups, int gap) {
  std::vector<Bounds> sequences;
  for (std::size_t i = 1; i < offsets.size(); ++i) {
    sequences.push_back({offsets[i - 1], offsets[i]});
  }
  const std::vector<std::int32_t> narrow(offsets.begin(), offsets.end());
  for (const Sequences& packing : {packed(offsets, rows), packed(narrow, rows)}) {
    for (const AttentionSchedule& schedule : divisions_of({packing, peer_groups, gap})) {
      expect_exact_cover(schedule, sequences);
    }
  }
}

// No peer group is far from the mean of the rows, and of a gap for each segment.
void expect_balance(const AttentionSchedule& schedule) {
  Numbers costs;
  for (const Segments& segments : segments_by_peer_group(schedule)) {
    std::int64_t& cost = costs.emplace_back();
    for (const SequenceSegment& segment : segments) {
      cost += schedule.gap + segment.end - segment.begin;
    }
  }
  const std::int64_t mean = std::reduce(costs.begin(), costs.end()) / schedule.peer_groups;
  EXPECT_LE(std::ranges::max(costs), mean + schedule.gap + 2 * std::int64_t{kTileRows})
      << schedule.peer_groups << " peer groups, a gap of " << schedule.gap;
}

TEST_F(AttentionScheduleTest, TakesEveryTileOfDenseSequencesOnce) {
  for (int i = 0; i < 500; ++i) {
    const int count = draw(11);
    const int rows = draw(13);
    const int peer_groups = 1 + draw(8);
    ASSERT_NO_FATAL_FAILURE(expect_dense_cover(count, rows, peer_groups, draw(10)));
  }
}

TEST_F(AttentionScheduleTest, TakesEveryTileOfVarlenSequencesOnce) {
  for (int i = 0; i < 500; ++i) {
    const Numbers offsets = draw_offsets(i);
    const std::int64_t rows = offsets.back() + draw(8);
    const int peer_groups = 1 + draw(8);
    ASSERT_NO_FATAL_FAILURE(expect_varlen_cover(offsets, rows, peer_groups, draw(10)));
  }
}

TEST_F(AttentionScheduleTest, PassesOverEmptySequencesAndPadding) {
  for (const Numbers& offsets : {Numbers{0}, Numbers{77}, Numbers{0, 0}, Numbers(100, 160),
                                 Numbers{0, 0, 1, 1, 130, 130}, Numbers{150, 155, 160}}) {
    for (const int peer_groups : {1, 2, 7, 132}) {
      expect_varlen_cover(offsets, 160, peer_groups, 0);
      expect_varlen_cover(offsets, 160, peer_groups, kGap);
    }
  }
}

TEST_F(AttentionScheduleTest, FindsItsPlaceAmongAnyNumberOfSequences) {
  for (const int count : {0, 1, 31, 32, 33, 1023, 1024, 1025, 32769, 65536}) {
    expect_dense_cover(count, 1, 132, kGap);
    expect_varlen_cover(offsets_of(Numbers(count, 1)), count, 132, kGap);
  }
}

TEST_F(AttentionScheduleTest, DividesAWorkloadThatIsTooLongFor32Bits) {
  Numbers lengths(20000, 1);
  lengths[7] = kMostRows - 20000;
  for (const int peer_groups : {1, 2, 33, 132}) {
    for (const int gap : {kGap, 1 << 20}) {
      expect_dense_cover(1, kMostRows, peer_groups, gap);
      expect_dense_cover(20000, kMostRows / 20000, peer_groups, gap);
      expect_varlen_cover(offsets_of(lengths), kMostRows, peer_groups, gap);
    }
  }
}

TEST_F(AttentionScheduleTest, GivesOnePeerGroupAWorkloadThatJustFitsIn32Bits) {
  constexpr int kCount = 10000;
  for (const int excess : {-1, 0, 1}) {
    Numbers lengths(kCount, 0);
    lengths[0] = std::numeric_limits<int>::max() - kCount * kGap + excess;
    expect_varlen_cover(offsets_of(lengths), kMostRows, 1, kGap);
  }
}

TEST_F(AttentionScheduleTest, BalancesSequencesOfOneLength) {
  for (const int peer_groups : {7, 33, 132}) {
    for (const int rows : {1, 64, 1000, 4096}) {
      expect_balance({{nullptr, false, 5, rows}, peer_groups, kGap});
      expect_balance({{nullptr, false, 768, rows}, peer_groups, kGap});
    }
  }
}

TEST_F(AttentionScheduleTest, SpreadsOneLongSequenceAmongShortOnes) {
  for (const int position : {0, 100, 199}) {
    Numbers lengths(200, 10);
    lengths[position] = 1'000'000;
    const Numbers offsets = offsets_of(lengths);
    for (const int peer_groups : {7, 33, 132}) {
      expect_balance({packed(offsets, offsets.back()), peer_groups, kGap});
    }
  }
}

// Otherwise a peer group that runs out of work would find none to take over.
TEST_F(AttentionScheduleTest, BalancesTheSlicesOfAQueue) {
  constexpr int kRows = 1000;
  for (const AttentionSchedule& schedule : divisions_of({{nullptr, false, 768, kRows}, 7, kGap})) {
    const int mean = schedule.sequences.count / schedule.slices();
    for (const Segments& segments : segments_in_runs(schedule, 1)) {
      ASSERT_NEAR(std::ssize(segments), mean + 1, 1) << describe(schedule);
    }
  }
}

TEST(SegmentTag, KeepsItsSliceAndItsEndsWhenItIsContinued) {
  for (const int slice : {0, 1, 16 * 1024 - 1}) {
    for (const int ends : {0, 1, 2, 3}) {
      const SegmentTag first(slice, ends % 2 == 1, ends >= 2);
      EXPECT_TRUE(first.starts_segment());
      EXPECT_FALSE(first.continued().starts_segment());
      for (const SegmentTag tag : {first, first.continued()}) {
        EXPECT_EQ(tag.slice(), slice);
        EXPECT_EQ(tag.starts_sequence(), ends % 2 == 1);
        EXPECT_EQ(tag.ends_sequence(), ends >= 2);
      }
    }
  }
}

template <class Index>
void expect_segments_within_q(std::mt19937& random) {
  for (int i = 0; i < 300; ++i) {
    const int rows = i % 10 == 0 ? kMostRows : static_cast<int>(log_uniform(14, random));
    const std::vector<Index> offsets = wild_offsets<Index>(rows, random);
    const AttentionSchedule schedule{packed(offsets, rows), 1 + i % 40, i % 2 * kGap, 1 + i % 3,
                                     1 + i % 7};
    for (const Segments& segments : segments_in_runs(schedule, 1)) {
      ASSERT_LE(std::ssize(segments), schedule.sequences.count);
      for (const SequenceSegment& segment : segments) {
        ASSERT_TRUE(0 <= segment.sequence && segment.sequence < schedule.sequences.count);
        ASSERT_TRUE(0 <= segment.begin && segment.begin < segment.end && segment.end <= rows)
            << segment.begin << " to " << segment.end << " of " << rows;
      }
    }
  }
}

TEST_F(AttentionScheduleTest, StaysWithinQWhateverTheOffsetsHold) {
  expect_segments_within_q<std::int32_t>(random_);
  expect_segments_within_q<std::int64_t>(random_);
}

TEST(Sequences, NumberTheTokensOfQInOrder) {
  const Sequences dense{nullptr, false, 4, 100};
  EXPECT_EQ(dense.batch_entry(3), 3);
  EXPECT_EQ(dense.token(3, 7), 307);
  const Numbers offsets{0, 5, 100};
  EXPECT_EQ(packed(offsets, 100).batch_entry(1), 0);
  EXPECT_EQ(packed(offsets, 100).token(1, 7), 7);
}

}  // namespace
}  // namespace freenorm::detail
