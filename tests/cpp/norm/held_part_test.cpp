// When a part of a row may be held as it is, and how accurate it is when it may not.
#include "norm/held_part.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <vector>

namespace freenorm::detail {
namespace {

HeldPart measured(const std::vector<float>& values, float pivot = 0) {
  HeldPart part{.count = static_cast<float>(values.size()), .pivot = pivot};
  for (const float value : values) {
    part.sum += value - pivot;
    part.squares += (value - pivot) * (value - pivot);
  }
  return part;
}

std::vector<float> alternating(float mean, float deviation) {
  std::vector<float> values(256, mean + deviation);
  std::fill_n(values.begin(), 128, mean - deviation);
  return values;
}

TEST(HeldPart, OrdinaryRowsAndPaddingNeedOnePass) {
  for (const float deviation : {0.0F, 0.01F, 1.0F, 1000.0F}) {
    const HeldPart part = measured(alternating(deviation / 2, deviation));
    EXPECT_TRUE(part.is_plain());
    EXPECT_EQ(part.better_pivot(), 0);
    EXPECT_EQ(part.exponent(), 0);
  }
}

TEST(HeldPart, LargeMeansAndExtremeScalesNeedTwo) {
  EXPECT_FALSE(measured(alternating(1.1F, 1)).is_plain());
  EXPECT_FALSE(measured(alternating(3, 0)).is_plain());
  EXPECT_NE(measured(alternating(1e17F, 1e13F)).better_pivot(), 0);
  EXPECT_FALSE(measured(alternating(0, 60000)).is_plain());
  EXPECT_FALSE(measured(alternating(0, 0.001F)).is_plain());
}

TEST(HeldPart, TheVarianceIsAccurateWhateverTheMean) {
  std::mt19937 random(0);
  for (const float mean : {0.0F, 0.9F, 1.1F, -100.0F, 8192.0F, 1e6F}) {
    std::vector<float> values(192);
    double exact_mean = 0;
    for (float& value : values) {
      value = std::normal_distribution(mean, 1.0F)(random);
      exact_mean += value / 192.0;
    }
    double exact_m2 = 0;
    for (const float value : values) {
      exact_m2 += (value - exact_mean) * (value - exact_mean);
    }
    const Moments moments = measured(values, measured(values).better_pivot()).moments();
    EXPECT_NEAR(moments.mean, exact_mean, 2e-7 * (1 + std::abs(mean)));
    EXPECT_NEAR(moments.m2 / exact_m2, 1, 2e-6);
  }
}

TEST(HeldPart, TheLargestPossibleValueFitsFp16AtEveryScale) {
  for (int exponent = -126; exponent <= 127; ++exponent) {
    for (const float mantissa : {1.0F, 1.999F}) {
      const HeldPart part{.count = 256, .squares = std::ldexp(mantissa, exponent)};
      const float largest = std::sqrt(part.squares) * power_of_two(part.exponent());
      ASSERT_LE(largest, 32768);
      ASSERT_GE(largest, part.is_plain() ? 0.0625 : 8192);
    }
  }
}

TEST(HeldPart, TheCorrectionUndoesThePivotAndTheScale) {
  const HeldPart part = measured(alternating(1e6, 3e5), 1e6);
  const float held = 3e5F * power_of_two(part.exponent());
  EXPECT_FLOAT_EQ(part.correction({.count = 1, .mean = 4e5, .m2 = 9e10}, 0)(held), 3);
}

}  // namespace
}  // namespace freenorm::detail
