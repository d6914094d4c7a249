// The activations against their definitions in fp64.
#include "device/activation.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <numbers>
#include <vector>

namespace freenorm::detail {
namespace {

double exact_cdf(double x) { return std::erfc(-x / std::numbers::sqrt2) / 2; }

double exact_gelu_tanh(double x) {
  return x * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x))) / 2;
}

struct Definition {
  const char* name;
  Activation activation;
  double (*exact)(double);
};

constexpr std::array<Definition, 7> kDefinitions{{
    {"relu", Activation::kRelu, [](double x) { return std::max(x, 0.0); }},
    {"relu2", Activation::kRelu2, [](double x) { return x * std::max(x, 0.0); }},
    {"leaky_relu", Activation::kLeakyRelu, [](double x) { return std::max(x, 0.01 * x); }},
    {"gelu", Activation::kGelu, [](double x) { return x * exact_cdf(x); }},
    {"gelu_tanh", Activation::kGeluTanh, exact_gelu_tanh},
    {"silu", Activation::kSilu, [](double x) { return x / (1 + std::exp(-x)); }},
    {"hardswish", Activation::kHardswish,
     [](double x) { return x * std::clamp(x + 3, 0.0, 6.0) / 6; }},
}};

float activated(Activation activation, float x) {
  with_activation(activation, [&](auto activate) { x = activate(x); });
  return x;
}

// Dense where the functions bend, and geometric over the rest of the range. In increasing order.
std::vector<float> real_line() {
  std::vector<float> magnitudes{1e30F, std::numeric_limits<float>::max()};
  for (int i = 0; i <= 20 * 256; ++i) {
    magnitudes.push_back(static_cast<float>(i) / 256);
  }
  for (int i = -100 * 8; i < 128 * 8; ++i) {
    magnitudes.push_back(std::exp2(static_cast<float>(i) / 8));
  }
  std::vector<float> points = magnitudes;
  for (const float magnitude : magnitudes) {
    points.push_back(-magnitude);
  }
  std::ranges::sort(points);
  return points;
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
