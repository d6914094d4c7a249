// The arithmetic of a row's gradient, against fp64.
#include "norm/row_gradient.h"

#include <gtest/gtest.h>

#include <random>

#include "exact_norm.h"

namespace freenorm::detail {
namespace {

constexpr std::size_t kColumns = 200;

struct Sample {
  NormKind kind;
  Row x;
  ExactNorm norm;
  Row gradient;
};

// The gradient has a mean and follows the normalized row. Noise alone would hide both corrections.
Sample random_sample(NormKind kind, std::mt19937& random, double scale = 1, double mean = 0.5) {
  std::normal_distribution<double> normal;
  Row x(kColumns);
  std::ranges::generate(x, [&] { return 1 + 3 * normal(random); });
  Sample sample{kind, x, exact_norm(x, kind), {}};
  for (const double normalized : sample.norm.normalized) {
    sample.gradient.push_back(scale * (mean + 0.7 * normalized + normal(random)));
  }
  return sample;
}

GradientSums sums_of(const Sample& sample, std::size_t first = 0, std::size_t end = kColumns) {
  double values = 0;
  double products = 0;
  for (std::size_t i = first; i < end; ++i) {
    values += sample.kind == NormKind::kLayer ? sample.gradient[i] : 0;
    products += sample.gradient[i] * sample.norm.normalized[i];
  }
  return {static_cast<float>(values), static_cast<float>(products)};
}

Row exact_gradient(const Sample& sample) {
  return exact_input_gradient(sample.gradient, sample.norm.normalized, sample.norm.rstd,
                              sample.kind);
}

void expect_gradient(const Sample& sample, GradientSums sums, float pivot = 0, float unit = 1) {
  const InputGradient formula =
      input_gradient(sums, kColumns, static_cast<float>(sample.norm.rstd), pivot, unit);
  const Row exact = exact_gradient(sample);
  const double tolerance = 1e-6 * sample.norm.rstd * largest_magnitude(sample.gradient);
  for (std::size_t i = 0; i < kColumns; ++i) {
    const auto held = static_cast<float>((sample.gradient[i] - pivot) / unit);
    ASSERT_NEAR(formula(held, static_cast<float>(sample.norm.normalized[i])), exact[i], tolerance);
  }
}

class RowGradient : public testing::TestWithParam<NormKind> {
 protected:
  std::mt19937 random_{0};
};

TEST_P(RowGradient, TheReferenceIsTheDerivativeOfTheNorm) {
  const Sample sample = random_sample(GetParam(), random_);
  const Row exact = exact_gradient(sample);
  for (std::size_t i = 0; i < kColumns; ++i) {
    const auto loss = [&](double step) {
      Row x = sample.x;
      x[i] += step;
      return dot(exact_norm(x, sample.kind).normalized, sample.gradient);
    };
    constexpr double kStep = 1e-4;
    ASSERT_NEAR((loss(kStep) - loss(-kStep)) / (2 * kStep), exact[i], 1e-7);
  }
}

TEST_P(RowGradient, AgreesWithFp64AtAnyScale) {
  for (const double scale : {1e-25, 1e-6, 1.0, 1e6, 1e25}) {
    const Sample sample = random_sample(GetParam(), random_, scale);
    expect_gradient(sample, sums_of(sample));
  }
}

TEST_P(RowGradient, UndoesAPivotAndAUnit) {
  for (const float unit : {0x1p-60F, 0x1p-10F, 1.0F, 0x1p20F}) {
    for (const float mean : {0.0F, -3.0F, 1000.0F}) {
      const Sample sample = random_sample(GetParam(), random_, unit, mean);
      expect_gradient(sample, sums_of(sample), 0, unit);
      expect_gradient(sample, sums_of(sample), mean * unit, 1);
      expect_gradient(sample, sums_of(sample), mean * unit, unit);
    }
  }
}

TEST_P(RowGradient, SumsMergeFromPartsOfAnySizeEvenEmptyOnes) {
  for (const std::size_t part : {8, 64, 192, 256}) {
    const Sample sample = random_sample(GetParam(), random_);
    GradientSums sums;
    for (std::size_t first = 0; first < kColumns + part; first += part) {
      sums = merge(sums, sums_of(sample, first, std::min(first + part, kColumns)));
    }
    expect_gradient(sample, sums);
  }
}

INSTANTIATE_TEST_SUITE_P(EachNorm, RowGradient, testing::Values(NormKind::kRms, NormKind::kLayer),
                         [](const auto& test) {
                           return test.param == NormKind::kRms ? "Rms" : "Layer";
                         });

TEST(InputGradient, IsExactlyZeroForAConstantGradientThatIsItsOwnPivot) {
  constexpr float kGradient = 1000.5F;
  for (const float count : {1.0F, 3.0F, 200.0F, 1152.0F}) {
    EXPECT_EQ(input_gradient({kGradient * count, 0}, count, 0.3F, kGradient)(0, 1.5F), 0);
  }
}

TEST(SegmentSums, MakeUpForTheRoundingOfAValueThatDominatesItsRow) {
  Row x(kColumns, 1);
  x[0] = 1000;
  const ExactNorm norm = exact_norm(x, NormKind::kRms);
  const auto rstd = static_cast<float>(norm.rstd);
  const auto rounded = static_cast<float>(norm.normalized[0] * (1 + 0x1p-9));
  SegmentSums first;
  SegmentSums rest;
  first.add(1, rounded);
  for (std::size_t i = 1; i < kColumns; ++i) {
    rest.add(0, static_cast<float>(norm.normalized[i]));
  }
  Row gradient(kColumns, 0);
  gradient[0] = 1;
  const double exact =
      exact_input_gradient(gradient, norm.normalized, norm.rstd, NormKind::kRms)[0];
  const auto error_with = [&](GradientSums sums) {
    return std::abs(input_gradient({0, sums.products}, kColumns, rstd)(1, rounded) / exact - 1);
  };
  SegmentSums row = merge(first, rest);
  row.gradient.values = row.normalized.values = 0;
  EXPECT_LT(error_with(row.corrected(kColumns, rstd, Norm{}.eps)), 0.01);
  EXPECT_GT(error_with(row.gradient), 10);
}

// The gradient of LayerNorm's input, from rows that were stored with some error.
Row gradient_from(const SegmentSums& sums, const Row& gradient, const Row& stored, double rstd) {
  const auto single = [](double value) { return static_cast<float>(value); };
  const InputGradient formula =
      input_gradient(sums.corrected(kColumns, single(rstd), Norm{}.eps), kColumns, single(rstd));
  Row result(kColumns);
  std::ranges::transform(gradient, stored, result.begin(),
                         [&](double g, double value) { return formula(single(g), single(value)); });
  return result;
}

// Exact but for one rounding each, so that only the correction is on trial.
SegmentSums segment_sums(const Row& gradient, const Row& stored) {
  const Row ones(kColumns, 1);
  const auto sum = [](const Row& a, const Row& b) { return static_cast<float>(dot(a, b)); };
  return {{sum(gradient, ones), sum(gradient, stored)}, {sum(stored, ones), sum(stored, stored)}};
}

TEST(SegmentSums, MakeUpForTheMeanThatRoundingGivesALayerNormRow) {
  Row x(kColumns);
  for (std::size_t i = 0; i < kColumns; ++i) {
    x[i] = i % 2 == 0 ? 1 : -1;
  }
  x[0] = 4000;
  const ExactNorm norm = exact_norm(x, NormKind::kLayer);
  Row gradient(kColumns, 0);
  gradient[0] = 1;
  const double exact =
      exact_input_gradient(gradient, norm.normalized, norm.rstd, NormKind::kLayer)[0];
  for (const double rounding : {-0x1p-8, 0x1p-8}) {
    Row stored = norm.normalized;
    stored[0] *= 1 + rounding;
    SegmentSums sums = segment_sums(gradient, stored);
    EXPECT_NEAR(gradient_from(sums, gradient, stored, norm.rstd)[0] / exact, 1, 0.05);
    sums.normalized.values = 0;  // Leaves only the correction of the length.
    EXPECT_GT(std::abs(gradient_from(sums, gradient, stored, norm.rstd)[0] / exact - 1), 1);
  }
}

TEST(SegmentSums, KeepAShiftOfTheStoredRowOutOfLayerNormsGradient) {
  std::mt19937 random(0);
  const Sample sample = random_sample(NormKind::kLayer, random);
  const Row exact = exact_gradient(sample);
  for (const double shift : {0.0, -1e-3, 1e-3}) {
    const Row stored = standardized(sample.norm.normalized, shift, 1);
    const Row actual = gradient_from(segment_sums(sample.gradient, stored), sample.gradient, stored,
                                     sample.norm.rstd);
    for (std::size_t i = 0; i < kColumns; ++i) {
      ASSERT_NEAR(actual[i], exact[i], 1e-5 * sample.norm.rstd) << "shifted by " << shift;
    }
  }
}

}  // namespace
}  // namespace freenorm::detail
