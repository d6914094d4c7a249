// `left_open` tells of the sequences that teams share just what a walk over all pieces finds.
#include <gtest/gtest.h>

#include <vector>

#include "../imagined_sequences.h"
#include "attention/short_keys/schedule.h"
#include "segments.h"

namespace freenorm::detail {
namespace {

class LeftOpen : public ImaginedSequences {
 protected:
  void expect_agreement(const AttentionSchedule& schedule) {
    SCOPED_TRACE(testing::Message() << schedule.sequences.count << " sequences, " << schedule.teams
                                    << " teams, a gap of " << schedule.gap);
    const std::vector<Pieces> pieces = pieces_by_team(schedule);
    std::vector<std::vector<int>> holders(schedule.sequences.count);
    for (int team = 0; team < schedule.teams; ++team) {
      // A team has one part for a sum that starts its sequence, and one for a sum that does not.
      int starting = 0;
      int continuing = 0;
      for (const Piece& piece : pieces[team]) {
        holders[piece.sequence].push_back(team);
        starting += piece.starts_sequence && !piece.ends_sequence ? 1 : 0;
        continuing += piece.starts_sequence ? 0 : 1;
      }
      ASSERT_LE(starting, 1) << "team " << team;
      ASSERT_LE(continuing, 1) << "team " << team;
    }

    std::vector<int> reports(schedule.sequences.count);
    for (int team = 0; team < schedule.teams; ++team) {
      const auto [sequence, teams] = schedule.left_open(team);
      if (teams != 0) {
        ASSERT_GE(teams, 2) << "team " << team;
        std::vector<int> in_a_row(teams);
        std::iota(in_a_row.begin(), in_a_row.end(), team);
        ASSERT_EQ(holders.at(sequence), in_a_row) << "sequence " << sequence;
        ASSERT_EQ(pieces[team].back().sequence, sequence);
        ASSERT_TRUE(pieces[team].back().starts_sequence);
        ++reports[sequence];
        ++shared_;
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
      const AttentionSchedule schedule{packed(offsets, rows), 1 + i % 40, i % 3 * kGap / 2};
      for (int team = 0; team < schedule.teams; ++team) {
        if (const auto [sequence, teams] = schedule.left_open(team); teams != 0) {
          ASSERT_TRUE(0 <= sequence && sequence < schedule.sequences.count) << sequence;
          ASSERT_TRUE(0 < teams && teams <= schedule.teams - team) << teams << " from " << team;
          ++shared_;
        }
      }
    }
  }

  int shared_ = 0;  // So that no test passes for want of a shared sequence.
};

TEST_F(LeftOpen, ReportsEachSharedDenseSequenceOnce) {
  for (int i = 0; i < 2000; ++i) {
    ASSERT_NO_FATAL_FAILURE(
        expect_agreement({{nullptr, false, draw(9), draw(13)}, 1 + draw(8), draw(10)}));
  }
  EXPECT_GT(shared_, 1000);
}

TEST_F(LeftOpen, ReportsEachSharedPackedSequenceOnce) {
  for (int i = 0; i < 2000; ++i) {
    const Numbers offsets = draw_offsets(i);
    ASSERT_NO_FATAL_FAILURE(
        expect_agreement({packed(offsets, offsets.back() + draw(8)), 1 + draw(8), draw(10)}));
  }
  EXPECT_GT(shared_, 1000);
}

TEST_F(LeftOpen, AgreesWhereverTheBordersOfSharesFall) {
  for (int length = 0; length <= 5 * kTileRows; ++length) {
    const Numbers offsets = offsets_of({length, 0, 2 * kTileRows + 1, length});
    for (const int teams : {1, 2, 3, 5, 8, 132}) {
      for (const int gap : {0, 1, kGap}) {
        ASSERT_NO_FATAL_FAILURE(expect_agreement({packed(offsets, offsets.back()), teams, gap}));
      }
    }
  }
  EXPECT_GT(shared_, 1000);
}

TEST_F(LeftOpen, GivesOneLongSequenceToAllTeams) {
  const Numbers offsets = offsets_of({10, 1'000'000, 10});
  const AttentionSchedule schedule{packed(offsets, offsets.back()), 132, kGap};
  EXPECT_EQ(schedule.left_open(0).sequence, 1);
  EXPECT_EQ(schedule.left_open(0).teams, 132);
  expect_agreement(schedule);
}

TEST_F(LeftOpen, AgreesOnALineThatIsTooLongFor32Bits) {
  Numbers lengths(20000, 1);
  lengths[7] = kMostRows - 20000;
  const Numbers offsets = offsets_of(lengths);
  for (const int teams : {1, 2, 33, 132}) {
    for (const int gap : {kGap, 1 << 20}) {
      expect_agreement({{nullptr, false, 1, kMostRows}, teams, gap});
      expect_agreement({{nullptr, false, 20000, kMostRows / 20000}, teams, gap});
      expect_agreement({packed(offsets, kMostRows), teams, gap});
    }
  }
  EXPECT_GT(shared_, 0);
}

TEST_F(LeftOpen, StaysAmongTheTeamsAndSequencesWhateverTheOffsetsHold) {
  expect_in_range_for_wild_offsets<std::int32_t>();
  expect_in_range_for_wild_offsets<std::int64_t>();
  EXPECT_GT(shared_, 100);
}

}  // namespace
}  // namespace freenorm::detail
