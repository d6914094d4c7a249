// The activations against their definitions in fp64.
#include "device/activation.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "exact_activations.h"

namespace freenorm::detail {
namespace {

float activated(Activation activation, float x) {
  with_activation(activation, [&](auto activate) { x = activate(x); });
  return x;
}

float slope_at(Activation activation, float x) {
  with_activation(activation, [&](auto activate) { x = activate.slope(x); });
  return x;
}

TEST(Activation, AgreesWithItsDefinitionOverTheRealLine) {
  for (const auto& [name, activation, exact] : kDefinitions) {
    for (const float x : real_line()) {
      const double expected = exact(x);
      const float actual = activated(activation, x);
      if (expected > std::numeric_limits<float>::max()) {
        ASSERT_GE(actual, std::numeric_limits<float>::max()) << name << " of " << x;
      } else {
        ASSERT_NEAR(actual, expected, 1e-5 * std::abs(expected) + 1e-10) << name << " of " << x;
      }
    }
  }
}

TEST(Activation, KeepsANan) {
  for (const Definition& definition : kDefinitions) {
    EXPECT_TRUE(std::isnan(activated(definition.activation, NAN))) << definition.name;
  }
}

TEST(Activation, NoneCallsNothing) {
  with_activation(Activation::kNone, [](auto) { ADD_FAILURE(); });
}

TEST(ExactSlope, IsTheDerivativeOfTheDefinition) {
  constexpr double kStep = 1e-6;
  for (const auto& [name, activation, exact] : definitions_with_identity()) {
    for (int i = -20 * 16; i < 20 * 16; ++i) {
      const double x = (i + 0.5) / 16;  // Never at a kink.
      const double difference = (exact(x + kStep) - exact(x - kStep)) / (2 * kStep);
      ASSERT_NEAR(exact_slope(activation, x), difference, 1e-6) << name << " at " << x;
    }
  }
}

// The line includes the kinks. The absolute error counts where a slope's two terms cancel.
TEST(Slope, AgreesWithItsDefinitionOverTheRealLine) {
  for (const auto& [name, activation, exact] : kDefinitions) {
    for (const float x : real_line()) {
      const double expected = exact_slope(activation, x);
      const float actual = slope_at(activation, x);
      if (expected > std::numeric_limits<float>::max()) {
        ASSERT_GE(actual, std::numeric_limits<float>::max()) << name << " at " << x;
      } else {
        const double cancelled = std::abs(x) < 3 ? 2e-6 : 1e-10;
        ASSERT_NEAR(actual, expected, 1e-5 * std::abs(expected) + cancelled) << name << " at " << x;
      }
    }
  }
}

TEST(Slope, OfARectifierCanBeTakenFromItsOutput) {
  for (const Activation activation : {Activation::kRelu, Activation::kLeakyRelu}) {
    for (const float x : real_line()) {
      ASSERT_EQ(slope_at(activation, activated(activation, x)), slope_at(activation, x)) << x;
    }
  }
}

TEST(WithoutOverflow, ChangesNothingButNegativeInfinity) {
  for (const float x : real_line()) {
    ASSERT_EQ(without_overflow(x), x);
  }
  EXPECT_EQ(without_overflow(INFINITY), INFINITY);
  EXPECT_TRUE(std::isnan(without_overflow(NAN)));
  EXPECT_EQ(without_overflow(-INFINITY), std::numeric_limits<float>::lowest());
}

TEST(WithoutOverflow, GivesEachActivationItsLimits) {
  const float x = without_overflow(-INFINITY);
  for (const auto& [name, activation, exact] : kDefinitions) {
    const float leak = activation == Activation::kLeakyRelu ? LeakyRelu::kLeak : 0;
    EXPECT_EQ(slope_at(activation, x), leak) << name;
    EXPECT_EQ(activated(activation, x), leak * x) << name;
  }
}

TEST(NormalCdf, KeepsItsRelativeAccuracyInTheTail) {
  constexpr double kFitError = 4e-6;
  for (int i = 0; i <= 6 * 4096; ++i) {
    const float x = static_cast<float>(-i) / 4096;
    const double exact = exact_cdf(x);
    // The exponent is evaluated in fp32, so its rounding grows with the logarithm.
    const double rounding = std::numeric_limits<float>::epsilon() * (1 - std::log(exact));
    ASSERT_NEAR(normal_cdf<DType::kFloat32>(x) / exact, 1, kFitError + rounding) << x;
  }
}

template <DType kResult>
void expect_steady_tail() {
  float previous = 0;
  for (const float x : real_line()) {
    if (x <= -6) {
      ASSERT_GE(normal_cdf<kResult>(x), previous) << x;
      previous = normal_cdf<kResult>(x);
    }
  }
  EXPECT_EQ(normal_cdf<kResult>(-1e30F), 0);
  EXPECT_EQ(normal_cdf<kResult>(1e30F), 1);
}

TEST(NormalCdf, FallsSteadilyToZeroPastTheFit) {
  expect_steady_tail<DType::kFloat32>();
  expect_steady_tail<DType::kFloat16>();
}

// Rounding to fp16 may change a result by 2^-11 of itself, and rounding x may change it by x^2
// times as much in the tail.
TEST(GeluFor16Bits, ErrsByAFractionOfWhatRoundingToFp16Does) {
  using Function = Gelu<DType::kFloat16>;
  for (int i = -6 * 4096; i <= 6 * 4096; ++i) {
    const float x = static_cast<float>(i) / 4096;
    const double tail = exact_cdf(-std::abs(x));
    const double bound = 0x1p-11 / 7 * (1 + x * x) * tail + 2e-7 * exact_cdf(x);
    ASSERT_NEAR(Function{}(x), x * exact_cdf(x), std::abs(x) * bound) << x;
    ASSERT_NEAR(Function::slope(x), exact_slope(Activation::kGelu, x), 2 * bound) << x;
  }
  EXPECT_TRUE(std::isnan(Function{}(NAN)));
  EXPECT_EQ(Function{}(INFINITY), INFINITY);
}

TEST(GeluTanhForBFloat16, ErrsByAFractionOfWhatRoundingDoes) {
  const GeluTanhForBFloat16 function;
  for (int i = -6 * 4096; i <= 6 * 4096; ++i) {
    const float x = static_cast<float>(i) / 4096;
    const double exact = GeluTanh{}(x);
    const double in_the_tail = -GeluTanh{}(-std::abs(x));
    const double share = std::min(0x1p-8 / 6 * (1 + x * x), 2.2e-3);
    ASSERT_NEAR(function(x), exact, share * in_the_tail + 2.2e-7 * (1 + std::abs(exact))) << x;
  }
  for (const float x : real_line()) {
    if (std::abs(x) > 6) {
      ASSERT_NEAR(function(x), std::max(x, 0.0F), 1e-10) << x;
    }
  }
  EXPECT_TRUE(std::isnan(function(NAN)));
  EXPECT_EQ(function(INFINITY), INFINITY);
}

}  // namespace
}  // namespace freenorm::detail
