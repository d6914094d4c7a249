// The two parts of a SplitNorm make a LayerNorm, and the first rounds nothing.
#include "norm/split_norm.h"

#include <gtest/gtest.h>

#include <random>

namespace freenorm::detail {
namespace {

constexpr float kEps = 1e-5F;

Moments row_of(float mean, float deviation) { return {1024, mean, 1024 * deviation * deviation}; }

TEST(SplitNorm, ThePartsMakeTheWholeAtAnyMeanAndScale) {
  std::mt19937 random(0);
  const auto magnitude = [&](float most) {
    return std::exp2(std::uniform_real_distribution(-most, most)(random));
  };
  for (int trial = 0; trial < 10000; ++trial) {
    const float deviation = magnitude(20);
    const Moments row =
        row_of(deviation * magnitude(12) * (trial % 2 == 0 ? 1.0F : -1.0F), deviation);
    const auto [coarse, rest] = split_norm(row, kEps);
    const double value = row.mean + 1.5 * deviation;
    const double whole = (value - row.mean) * rstd(row, kEps);
    const double in_parts = ((value - coarse.mean) * coarse.rstd - rest.mean) * rest.rstd;
    ASSERT_NEAR(in_parts, whole, 1e-12);
    ASSERT_LT(std::abs(rest.mean), 1.0F / 16);
    ASSERT_TRUE(1 <= rest.rstd && rest.rstd < 2) << rest.rstd;
  }
}

TEST(SplitNorm, AnOrdinaryRowIsOnlyScaledByAPowerOfTwo) {
  const RowScaling coarse = split_norm(row_of(0.1F, 3), kEps).coarse;
  EXPECT_EQ(coarse.mean, 0);
  EXPECT_EQ(coarse.rstd, 0.25F);
}

TEST(SplitNorm, ALargeMeanIsCutToAFewBits) {
  EXPECT_EQ(split_norm(row_of(1000.3F, 3), kEps).coarse.mean, 1000.25F);
}

TEST(SplitNorm, AConstantRowGivesZero) {
  EXPECT_EQ(split_norm(row_of(7.7F, 0), kEps).rest.rstd, 0);
}

}  // namespace
}  // namespace freenorm::detail
