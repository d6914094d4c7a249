// Dropout's generator is Philox, and its mask has the right rate and no correlations.
#include "device/dropout.h"

#include <gtest/gtest.h>

#include <bit>
#include <random>

#include "exact_dropout.h"

namespace freenorm::detail {
namespace {

constexpr std::uint64_t kSeed = 2024;
constexpr int kRows = 128;
constexpr int kColumns = 256;

struct Place {
  std::uint64_t seed;
  std::uint32_t row;
  std::uint32_t column;
};

DropoutParams with_rate(float rate) { return lower(Dropout{rate, &kSeed}); }

bool is_kept(const DropoutParams& dropout, Place place) {
  const std::uint32_t bits = dropout.kept_bits(place.seed, place.row, place.column / 8);
  return (bits >> place.column % 8 & 1) != 0;
}

// Expects `holds` at a share `chance` of the places, to within five standard deviations.
template <class Predicate>
void expect_share(double chance, Predicate holds) {
  int count = 0;
  for (std::uint32_t row = 0; row < kRows; ++row) {
    for (std::uint32_t column = 0; column < kColumns; ++column) {
      count += holds(Place{kSeed, row, column}) ? 1 : 0;
    }
  }
  constexpr double kPlaces = kRows * kColumns;
  EXPECT_NEAR(count, chance * kPlaces, 5 * std::sqrt(kPlaces * chance * (1 - chance)));
}

// These are the three vectors for philox4x32 with 10 rounds in Random123's kat_vectors.
TEST(Dropout, PhiloxGivesTheKnownAnswers) {
  const auto expect_answer = [](PhiloxBlock counter, std::uint64_t key, PhiloxBlock answer) {
    EXPECT_EQ(std::bit_cast<PhiloxBlock>(philox(std::bit_cast<PhiloxWords>(counter), key)), answer);
    EXPECT_EQ(exact_philox(counter, key), answer);
  };
  expect_answer({0, 0, 0, 0}, 0, {0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8});
  expect_answer({~0U, ~0U, ~0U, ~0U}, ~0ULL, {0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD});
  expect_answer({0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344}, 0x299F31D0'A4093822,
                {0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1});
}

TEST(Dropout, TheMaskIsTheOneThatTheHeaderDescribes) {
  std::mt19937_64 random(0);
  for (int trial = 0; trial < 5000; ++trial) {
    const float rate = std::uniform_real_distribution<float>(0.001F, 0.999F)(random);
    const Place place{random(), static_cast<std::uint32_t>(random() >> 33),
                      static_cast<std::uint32_t>(random() >> 33)};
    const DropoutParams dropout = with_rate(rate);
    ASSERT_FLOAT_EQ(is_kept(dropout, place) ? dropout.kept_factor : 0,
                    exact_dropout_factor(rate, place.seed, place.row, place.column));
  }
}

TEST(Dropout, DropsItsShareOfTheElements) {
  for (const float rate : {0.01F, 0.1F, 0.5F, 0.9F, 1.0F}) {
    SCOPED_TRACE(rate);
    expect_share(rate, [&](Place place) { return !is_kept(with_rate(rate), place); });
  }
}

TEST(Dropout, TheExtremeRatesDivideByNothing) {
  EXPECT_FALSE(with_rate(0).is_present());
  EXPECT_EQ(with_rate(1).kept_factor, 0);
}

// Two fair bits agree half the time only if they are independent.
TEST(Dropout, NeighbouringColumnsRowsAndSeedsAreIndependent) {
  const DropoutParams dropout = with_rate(0.5F);
  for (const Place step : {Place{0, 0, 1}, Place{0, 0, 2}, Place{0, 0, 8}, Place{0, 1, 0},
                           Place{0, 1, 8}, Place{1, 0, 0}, Place{1ULL << 32, 0, 0}}) {
    SCOPED_TRACE(testing::Message() << step.seed << ", " << step.row << ", " << step.column);
    expect_share(0.5, [&](Place at) {
      const Place neighbour{at.seed + step.seed, at.row + step.row, at.column + step.column};
      return is_kept(dropout, at) == is_kept(dropout, neighbour);
    });
  }
}

}  // namespace
}  // namespace freenorm::detail
