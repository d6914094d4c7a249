// The activations of a scaled score, and their slopes, against the definitions in fp64.
#include "attention/score_activation.h"

#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <limits>

#include "../device/exact_activations.h"

namespace freenorm::detail {
namespace {

constexpr std::array kScales{1.0F, 0.0883883F, 0x1p-12F, 7.0F, -0.3F, 0.0F};

// The cubic's terms square the score, so they need one whose square is well within fp32's range.
constexpr float kLargestScore = 1e17F;

struct Point {
  float value = NAN;
  float slope = NAN;
};

Point point_at(Activation activation, float scale, float score) {
  Point point;
  with_score_activation(activation, scale,
                        [&](auto function) { point = {function(score), function.slope(score)}; });
  return point;
}

// Calls `check(definition, scale, score)` until one fails.
template <class Check>
void for_each_case(Check check) {
  const std::vector<float> scores = real_line();
  for (const Definition& definition : definitions_with_identity()) {
    for (const float scale : kScales) {
      for (const float score : scores) {
        if (std::abs(score) <= kLargestScore) {
          check(definition, scale, score);
        }
        if (testing::Test::HasFatalFailure()) {
          FAIL() << definition.name << " of " << scale << " * " << score;
        }
      }
    }
  }
}

TEST(ScoreActivation, AgreesWithItsDefinition) {
  for_each_case([](const Definition& definition, float scale, float score) {
    const double x = double{scale} * score;
    const double expected = definition.exact(x);
    // 1 + tanh cancels in the tail, which leaves an error in proportion to x until it saturates.
    const double cancellation = std::abs(x) < 30 ? 2e-7 * std::abs(x) : 0;
    ASSERT_NEAR(point_at(definition.activation, scale, score).value, expected,
                1e-5 * std::abs(expected) + cancellation + 1e-10);
  });
}

TEST(ScoreActivation, HasTheSlopeOfItsDefinition) {
  for_each_case([](const Definition& definition, float scale, float score) {
    const double x = double{scale} * score;
    const double step = 1e-6 * std::max(std::abs(x), 1e-3);
    const double below = scale * (definition.exact(x) - definition.exact(x - step)) / step;
    const double above = scale * (definition.exact(x + step) - definition.exact(x)) / step;
    // The two differ at a kink, where either will do.
    const double tolerance = 2e-5 * (std::abs(scale) + std::abs(above));
    ASSERT_NEAR(point_at(definition.activation, scale, score).slope, (below + above) / 2,
                std::abs(above - below) / 2 + tolerance);
  });
}

TEST(ScoreActivation, SaturatesUpToTheLargestFloat) {
  constexpr float kLargest = std::numeric_limits<float>::max();
  for (const Activation activation :
       {Activation::kGelu, Activation::kGeluTanh, Activation::kSilu}) {
    for (const float score : {kLargestScore, 1e30F, kLargest}) {
      EXPECT_FLOAT_EQ(point_at(activation, 0.25F, score).value, score / 4);
      EXPECT_EQ(point_at(activation, 0.25F, -score).value, 0);
    }
  }
}

TEST(ScoreActivation, TakesTheFlatterSideOfAKinkAtZero) {
  EXPECT_EQ(point_at(Activation::kRelu, 2, 0).slope, 0);
  EXPECT_EQ(point_at(Activation::kLeakyRelu, 2, 0).slope, 0.02F);
}

// Absent keys are loaded as zeros, and are not masked.
TEST(ScoreActivation, IsExactlyZeroAtZero) {
  for (const Definition& definition : definitions_with_identity()) {
    for (const float scale : kScales) {
      EXPECT_EQ(point_at(definition.activation, scale, 0).value, 0) << definition.name;
    }
  }
}

TEST(ScoreActivation, KeepsANan) {
  for (const Definition& definition : definitions_with_identity()) {
    for (const float scale : kScales) {
      EXPECT_TRUE(std::isnan(point_at(definition.activation, scale, NAN).value)) << definition.name;
    }
  }
}

}  // namespace
}  // namespace freenorm::detail
