// What `left_open` says of split sequences agrees with a walk over all segments.
#include <gtest/gtest.h>

#include <vector>

#include "../imagined_sequences.h"
#include "attention/short_keys/schedule.h"
#include "segments.h"

namespace freenorm::detail {
namespace {

class LeftOpen : public ImaginedSequences {
 protected:
  void expect_agreement(const AttentionSchedule& whole) {
    for (const AttentionSchedule& schedule : divisions_of(whole)) {
      ASSERT_NO_FATAL_FAILURE(expect_agreement_as_divided(schedule));
    }
  }

  void expect_agreement_as_divided(const AttentionSchedule& schedule) {
    SCOPED_TRACE(describe(schedule));
    const std::vector<Segments> segments = segments_by_stretch(schedule);
    std::vector<std::vector<int>> holders(schedule.sequences.count);
    for (int stretch = 0; stretch < schedule.stretches(); ++stretch) {
      // A stretch has one part for a sum that starts its sequence, and one for a sum that does not.
      int starting = 0;
      int continuing = 0;
      for (const SequenceSegment& segment : segments[stretch]) {
        holders[segment.sequence].push_back(stretch);
        starting += segment.tag.starts_sequence() && !segment.tag.ends_sequence() ? 1 : 0;
        continuing += segment.tag.starts_sequence() ? 0 : 1;
      }
      ASSERT_LE(starting, 1) << "stretch " << stretch;
      ASSERT_LE(continuing, 1) << "stretch " << stretch;
    }

    std::vector<int> reports(schedule.sequences.count);
    for (int stretch = 0; stretch < schedule.stretches(); ++stretch) {
      const auto [sequence, stretches] = schedule.left_open(stretch);
      if (stretches != 0) {
        ASSERT_GE(stretches, 2) << "stretch " << stretch;
        std::vector<int> in_a_row(stretches);
        std::iota(in_a_row.begin(), in_a_row.end(), stretch);
        ASSERT_EQ(holders.at(sequence), in_a_row) << "sequence " << sequence;
        ASSERT_EQ(segments[stretch].back().sequence, sequence);
        ASSERT_TRUE(segments[stretch].back().tag.starts_sequence());
        ++reports[sequence];
        ++split_;
      }
    }
    for (int sequence = 0; sequence < schedule.sequences.count; ++sequence) {
      ASSERT_EQ(reports[sequence], holders[sequence].size() > 1 ? 1 : 0) << "sequence " << sequence;
    }
  }

  template <class Index>
  void expect_in_range_for_wild_offsets() {
    for (int i = 0; i < 1000; ++i) {
      const int rows = i % 10 == 0 ? kMostRows : 1 + draw(14);
      const std::vector<Index> offsets = wild_offsets<Index>(rows, random_);
      const AttentionSchedule schedule{packed(offsets, rows), 1 + i % 40, i % 3 * kGap / 2,
                                       1 + i % 4, 1 + i % 7};
      for (int stretch = 0; stretch < schedule.stretches(); ++stretch) {
        if (const auto [sequence, stretches] = schedule.left_open(stretch); stretches != 0) {
          ASSERT_TRUE(0 <= sequence && sequence < schedule.sequences.count) << sequence;
          ASSERT_TRUE(0 < stretches && stretches <= schedule.stretches() - stretch)
              << stretches << " from " << stretch;
          ++split_;
        }
      }
    }
  }

  // Counts the split sequences, so that no test passes for want of one.
  int split_ = 0;
};

TEST_F(LeftOpen, ReportsEachSplitDenseSequenceOnce) {
  for (int i = 0; i < 2000; ++i) {
    ASSERT_NO_FATAL_FAILURE(
        expect_agreement({{nullptr, false, draw(9), draw(13)}, 1 + draw(8), draw(10)}));
  }
  EXPECT_GT(split_, 1000);
}

TEST_F(LeftOpen, ReportsEachSplitVarlenSequenceOnce) {
  for (int i = 0; i < 2000; ++i) {
    const Numbers offsets = draw_offsets(i);
    ASSERT_NO_FATAL_FAILURE(
        expect_agreement({packed(offsets, offsets.back() + draw(8)), 1 + draw(8), draw(10)}));
  }
  EXPECT_GT(split_, 1000);
}

TEST_F(LeftOpen, AgreesWhereverTheBordersOfStretchesFall) {
  for (int length = 0; length <= 5 * kTileRows; ++length) {
    const Numbers offsets = offsets_of({length, 0, 2 * kTileRows + 1, length});
    for (const int peer_groups : {1, 2, 3, 5, 8, 132}) {
      for (const int gap : {0, 1, kGap}) {
        ASSERT_NO_FATAL_FAILURE(
            expect_agreement({packed(offsets, offsets.back()), peer_groups, gap}));
      }
    }
  }
  EXPECT_GT(split_, 1000);
}

TEST_F(LeftOpen, GivesOneLongSequenceToAllPeerGroups) {
  const Numbers offsets = offsets_of({10, 1'000'000, 10});
  const AttentionSchedule schedule{packed(offsets, offsets.back()), 132, kGap};
  EXPECT_EQ(schedule.left_open(0).sequence, 1);
  EXPECT_EQ(schedule.left_open(0).stretches, 132);
  expect_agreement(schedule);
}

TEST_F(LeftOpen, AgreesOnAWorkloadThatIsTooLongFor32Bits) {
  Numbers lengths(20000, 1);
  lengths[7] = kMostRows - 20000;
  const Numbers offsets = offsets_of(lengths);
  for (const int peer_groups : {1, 2, 33, 132}) {
    for (const int gap : {kGap, 1 << 20}) {
      expect_agreement({{nullptr, false, 1, kMostRows}, peer_groups, gap});
      expect_agreement({{nullptr, false, 20000, kMostRows / 20000}, peer_groups, gap});
      expect_agreement({packed(offsets, kMostRows), peer_groups, gap});
    }
  }
  EXPECT_GT(split_, 0);
}

TEST_F(LeftOpen, StaysAmongTheStretchesAndSequencesWhateverTheOffsetsHold) {
  expect_in_range_for_wild_offsets<std::int32_t>();
  expect_in_range_for_wild_offsets<std::int64_t>();
  EXPECT_GT(split_, 100);
}

}  // namespace
}  // namespace freenorm::detail
