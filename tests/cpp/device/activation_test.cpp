// The activations against their definitions in fp64.
#include "device/activation.h"

#include <gtest/gtest.h>

#include <cmath>
#include <limits>

#include "exact_activations.h"

namespace freenorm::detail {
namespace {

float activated(Activation activation, float x) {
  with_activation(activation, [&](auto activate) { x = activate(x); });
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

TEST(NormalCdf, KeepsItsRelativeAccuracyInTheTail) {
  constexpr double kFitError = 4e-6;
  for (int i = 0; i <= 6 * 4096; ++i) {
    const float x = static_cast<float>(-i) / 4096;
    const double exact = exact_cdf(x);
    // The exponent is evaluated in fp32, so its rounding grows with the logarithm.
    const double rounding = std::numeric_limits<float>::epsilon() * (1 - std::log(exact));
    ASSERT_NEAR(normal_cdf(x) / exact, 1, kFitError + rounding) << x;
  }
}

TEST(NormalCdf, FallsSteadilyToZeroPastTheFit) {
  float previous = 0;
  for (const float x : real_line()) {
    if (x <= -6) {
      ASSERT_GE(normal_cdf(x), previous) << x;
      previous = normal_cdf(x);
    }
  }
  EXPECT_EQ(normal_cdf(-1e30F), 0);
  EXPECT_EQ(normal_cdf(1e30F), 1);
}

}  // namespace
}  // namespace freenorm::detail
