// One pass over a row gives accurate moments, wherever its mean lies.
#include "norm/pivoted_sums.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <random>
#include <span>
#include <vector>

#include "exact_moments.h"

namespace freenorm::detail {
namespace {

using Row = std::vector<float>;

constexpr std::size_t kBatch = 64;
constexpr std::array kWidths{8, 72, 4096, 16384};

Sums batch_at(const Row& row, std::size_t first, float pivot) {
  Sums sums;
  for (const float value : std::span(row).subspan(first, std::min(kBatch, row.size() - first))) {
    sums.add(value - pivot);
  }
  return sums;
}

float pivot_of(const Row& row) {
  return pivot_for(batch_at(row, 0, 0), static_cast<float>(std::min(kBatch, row.size())));
}

Moments moments_of(const Row& row) {
  const float pivot = pivot_of(row);
  Sums sums;
  for (std::size_t first = 0; first < row.size(); first += kBatch) {
    sums = merge(sums, batch_at(row, first, pivot));
  }
  return moments_around(pivot, static_cast<float>(row.size()), sums.values, sums.squares);
}

Row random_row(int width, float mean) {
  std::mt19937 random(width);
  Row row(width);
  std::ranges::generate(row, [&] { return std::normal_distribution(mean, 1.0F)(random); });
  return row;
}

void expect_accurate(const Row& row, double tolerance) {
  const auto [count, mean, m2] = exact_moments(row);
  const Moments moments = moments_of(row);
  EXPECT_NEAR(moments.mean, mean, tolerance * std::sqrt(m2 / count) + 1e-7 * std::abs(mean))
      << count;
  EXPECT_NEAR(moments.m2 / m2, 1, tolerance) << count << " values around " << mean;
}

TEST(PivotedSums, OnlyARowFarFromZeroTakesAPivot) {
  EXPECT_EQ(pivot_of(Row(kBatch, 0)), 0);
  EXPECT_EQ(pivot_of(random_row(4096, 0)), 0);
  EXPECT_EQ(pivot_of(random_row(4096, 2)), 0);
  EXPECT_NEAR(pivot_of(random_row(4096, 8)), 8, 1);
  EXPECT_NEAR(pivot_of(random_row(4096, -100)), -100, 1);
}

TEST(PivotedSums, ALargeMeanCancelsNothing) {
  for (const int width : kWidths) {
    for (const float mean : {0.0F, 3.0F, 100.0F, 10000.0F, -10000.0F}) {
      expect_accurate(random_row(width, mean), 2e-5);
    }
  }
}

TEST(PivotedSums, AConstantRowHasNoVariance) {
  for (const int width : kWidths) {
    // Values of 16-bit types, whose sum over a batch is exact.
    for (const float value : {0.0F, 0.10009765625F, -3.0F, 65504.0F}) {
      const Moments moments = moments_of(Row(width, value));
      EXPECT_EQ(moments.mean, value);
      EXPECT_EQ(moments.m2, 0);
    }
  }
}

TEST(PivotedSums, AnOutlierMayComeFirst) {
  for (const int width : kWidths) {
    for (const float mean : {0.0F, 100.0F, 10000.0F}) {
      for (const float outlier : {0.0F, 1000.0F, -60000.0F}) {
        Row row = random_row(width, mean);
        row.front() = outlier;
        expect_accurate(row, 1e-3);
      }
    }
  }
}

// The worst case: the pivot misses the mean by sqrt(width / kBatch) standard deviations.
TEST(PivotedSums, TheFirstBatchMayBeUnlikeTheRest) {
  for (const int width : {72, 4096, 16384}) {
    for (const float mean : {0.0F, 100.0F, 10000.0F}) {
      for (const float shifted : {0.0F, 10.0F, 1000.0F}) {
        Row row = random_row(width, mean);
        std::ranges::copy(random_row(kBatch, shifted), row.begin());
        expect_accurate(row, 1e-3);
      }
    }
  }
}

}  // namespace
}  // namespace freenorm::detail
