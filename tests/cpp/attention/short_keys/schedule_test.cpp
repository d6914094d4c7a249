// The teams take every tile once and about as much each, whatever the sequences' lengths.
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

// Taken team by team, the pieces of a sequence must follow each other from its start to its end.
void expect_exact_cover(const AttentionSchedule& schedule, const std::vector<Bounds>& sequences) {
  SCOPED_TRACE(testing::Message() << sequences.size() << " sequences, " << schedule.teams
                                  << " teams, a gap of " << schedule.gap);
  std::vector<Bounds> left = sequences;
  for (const Pieces& pieces : pieces_by_team(schedule)) {
    int previous = -1;
    for (const Piece& piece : pieces) {
      const Bounds whole = sequences.at(piece.sequence);
      ASSERT_GT(piece.sequence, previous);
      ASSERT_EQ(piece.begin, left[piece.sequence].begin);
      ASSERT_LT(piece.begin, piece.end);
      ASSERT_EQ(piece.starts_sequence, piece.begin == whole.begin);
      ASSERT_EQ(piece.ends_sequence, piece.end == whole.end);
      const std::int64_t tiles_end = piece.begin + std::int64_t{piece.tiles()} * kTileRows;
      ASSERT_EQ(piece.end, std::min(tiles_end, whole.end));
      ASSERT_LT(tiles_end - piece.end, kTileRows);
      left[piece.sequence].begin = piece.end;
      previous = piece.sequence;
    }
  }
  for (const Bounds& rest : left) {
    ASSERT_EQ(rest.begin, rest.end);
  }
}

void expect_dense_cover(int count, int rows, int teams, int gap) {
  expect_exact_cover({{nullptr, false, count, rows}, teams, gap},
                     std::vector(count, Bounds{0, rows}));
}

void expect_packed_cover(const Numbers& offsets, std::int64_t rows, int teams, int gap) {
  std::vector<Bounds> sequences;
  for (std::size_t i = 1; i < offsets.size(); ++i) {
    sequences.push_back({offsets[i - 1], offsets[i]});
  }
  const std::vector<std::int32_t> narrow(offsets.begin(), offsets.end());
  expect_exact_cover({packed(offsets, rows), teams, gap}, sequences);
  expect_exact_cover({packed(narrow, rows), teams, gap}, sequences);
}

// No team is far from the mean of the rows, and of a gap for each piece.
void expect_balance(const AttentionSchedule& schedule) {
  Numbers costs;
  for (const Pieces& pieces : pieces_by_team(schedule)) {
    std::int64_t& cost = costs.emplace_back();
    for (const Piece& piece : pieces) {
      cost += schedule.gap + piece.end - piece.begin;
    }
  }
  const std::int64_t mean = std::reduce(costs.begin(), costs.end()) / schedule.teams;
  EXPECT_LE(std::ranges::max(costs), mean + schedule.gap + 2 * std::int64_t{kTileRows})
      << schedule.teams << " teams, a gap of " << schedule.gap;
}

TEST_F(AttentionScheduleTest, TakesEveryTileOfDenseSequencesOnce) {
  for (int i = 0; i < 500; ++i) {
    const int count = draw(11);
    const int rows = draw(13);
    const int teams = 1 + draw(8);
    ASSERT_NO_FATAL_FAILURE(expect_dense_cover(count, rows, teams, draw(10)));
  }
}

TEST_F(AttentionScheduleTest, TakesEveryTileOfPackedSequencesOnce) {
  for (int i = 0; i < 500; ++i) {
    const Numbers offsets = draw_offsets(i);
    const std::int64_t rows = offsets.back() + draw(8);
    const int teams = 1 + draw(8);
    ASSERT_NO_FATAL_FAILURE(expect_packed_cover(offsets, rows, teams, draw(10)));
  }
}

TEST_F(AttentionScheduleTest, PassesOverEmptySequencesAndPadding) {
  for (const Numbers& offsets : {Numbers{0}, Numbers{77}, Numbers{0, 0}, Numbers(100, 160),
                                 Numbers{0, 0, 1, 1, 130, 130}, Numbers{150, 155, 160}}) {
    for (const int teams : {1, 2, 7, 132}) {
      expect_packed_cover(offsets, 160, teams, 0);
      expect_packed_cover(offsets, 160, teams, kGap);
    }
  }
}

TEST_F(AttentionScheduleTest, FindsItsPlaceAmongAnyNumberOfSequences) {
  for (const int count : {0, 1, 31, 32, 33, 1023, 1024, 1025, 32769, 65536}) {
    expect_dense_cover(count, 1, 132, kGap);
    expect_packed_cover(offsets_of(Numbers(count, 1)), count, 132, kGap);
  }
}

TEST_F(AttentionScheduleTest, DividesALineThatIsTooLongFor32Bits) {
  Numbers lengths(20000, 1);
  lengths[7] = kMostRows - 20000;
  for (const int teams : {1, 2, 33, 132}) {
    for (const int gap : {kGap, 1 << 20}) {
      expect_dense_cover(1, kMostRows, teams, gap);
      expect_dense_cover(20000, kMostRows / 20000, teams, gap);
      expect_packed_cover(offsets_of(lengths), kMostRows, teams, gap);
    }
  }
}

TEST_F(AttentionScheduleTest, GivesOneTeamALineThatJustFitsIn32Bits) {
  constexpr int kCount = 10000;
  for (const int excess : {-1, 0, 1}) {
    Numbers lengths(kCount, 0);
    lengths[0] = std::numeric_limits<int>::max() - kCount * kGap + excess;
    expect_packed_cover(offsets_of(lengths), kMostRows, 1, kGap);
  }
}

TEST_F(AttentionScheduleTest, BalancesSequencesOfOneLength) {
  for (const int teams : {7, 33, 132}) {
    for (const int rows : {1, 64, 1000, 4096}) {
      expect_balance({{nullptr, false, 5, rows}, teams, kGap});
      expect_balance({{nullptr, false, 768, rows}, teams, kGap});
    }
  }
}

TEST_F(AttentionScheduleTest, SpreadsOneLongSequenceAmongShortOnes) {
  for (const int position : {0, 100, 199}) {
    Numbers lengths(200, 10);
    lengths[position] = 1'000'000;
    const Numbers offsets = offsets_of(lengths);
    for (const int teams : {7, 33, 132}) {
      expect_balance({packed(offsets, offsets.back()), teams, kGap});
    }
  }
}

template <class Index>
void expect_pieces_within_q(std::mt19937& random) {
  for (int i = 0; i < 300; ++i) {
    const int rows = i % 10 == 0 ? kMostRows : static_cast<int>(log_uniform(14, random));
    const std::vector<Index> offsets = wild_offsets<Index>(rows, random);
    const AttentionSchedule schedule{packed(offsets, rows), 1 + i % 40, i % 2 * kGap};
    for (const Pieces& pieces : pieces_by_team(schedule)) {
      ASSERT_LE(std::ssize(pieces), schedule.sequences.count);
      for (const Piece& piece : pieces) {
        ASSERT_TRUE(0 <= piece.sequence && piece.sequence < schedule.sequences.count);
        ASSERT_TRUE(0 <= piece.begin && piece.begin < piece.end && piece.end <= rows)
            << piece.begin << " to " << piece.end << " of " << rows;
      }
    }
  }
}

TEST_F(AttentionScheduleTest, StaysWithinQWhateverTheOffsetsHold) {
  expect_pieces_within_q<std::int32_t>(random_);
  expect_pieces_within_q<std::int64_t>(random_);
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
