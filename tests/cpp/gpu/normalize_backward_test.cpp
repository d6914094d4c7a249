// normalize_backward on a GPU, from what normalize saves for it.
#include <gtest/gtest.h>

#include <cmath>
#include <vector>

#include "../norm/exact_norm.h"
#include "../support/gpu_checks.h"
#include "freenorm/freenorm.h"

namespace freenorm {
namespace {

constexpr Entry<NormalizeBackwardArguments> kBackward{plan_normalize_backward, normalize_backward};

enum class Source : bool { kInput, kNormalized };

struct Gradients {
  explicit Gradients(const Extents& extents)
      : input(extents.matrix(DType::kFloat32)),
        input_copy(extents.matrix(DType::kFloat16)),
        norm_weight(extents.per_column(DType::kFloat32)),
        norm_bias(extents.per_column(DType::kBFloat16)),
        bias(extents.per_column(DType::kFloat32)) {}

  GuardedMatrix input;
  GuardedMatrix input_copy;
  GuardedMatrix norm_weight;
  GuardedMatrix norm_bias;
  GuardedMatrix bias;
};

class TrainingStep {
 public:
  TrainingStep(const Extents& extents, NormKind kind, std::mt19937& random)
      : extents_(extents), kind_(kind) {
    x_.randomize(2, random, 1);
    gain_.randomize(0.3F, random, 1);
    grad_sum_.randomize(0.5F, random);
    // The gradient follows the output and has a mean, as noise alone would hide both corrections.
    std::normal_distribution noise;
    grad_output_.fill([&](int row, int column) { return 0.4 * x_(row, column) + noise(random); });
  }

  void check_forward() {
    GuardedMatrix output = extents_.matrix(DType::kBFloat16);
    const NormalizeArguments arguments{.x = x_.view(),
                                       .norm = norm(),
                                       .output = output.view(),
                                       .normalized = normalized_.view(),
                                       .mean = mean_.vector(),
                                       .rstd = rstd_.vector()};
    ASSERT_EQ(normalize(arguments, nullptr).message, "");
    std::vector<ExactNorm> exact;
    for (const Row& row : x_.rows()) {
      exact.push_back(exact_norm(row, kind_));
    }
    const auto near = [](double value) { return Expected{value, 1e-5 * (std::abs(value) + 1)}; };
    expect_matrix("mean", mean_, [&](int, int row) { return near(exact[row].mean); });
    expect_matrix("rstd", rstd_, [&](int, int row) { return near(exact[row].rstd); });
    expect_matrix("normalized", normalized_,
                  [&](int row, int column) { return near(exact[row].normalized[column]); });
    expect_matrix("output", output, [&](int row, int column) {
      return near(exact[row].normalized[column] * gain_(0, column));
    });
  }

  void check_backward(Source source, Launch launch) const {
    Gradients gradients(extents_);
    NormalizeBackwardArguments arguments{
        .grad_output = grad_output_.view(),
        .x = source == Source::kInput ? x_.view() : normalized_.view(),
        .is_normalized = source == Source::kNormalized,
        .rstd = rstd_.vector(),
        .norm = norm(),
        .grad_sum = grad_sum_.view(),
        .grad_input = gradients.input.view(),
        .grad_input_copy = gradients.input_copy.view(),
        .grad_norm_weight = gradients.norm_weight.vector(),
        .grad_norm_bias = gradients.norm_bias.vector(),
        .grad_bias = gradients.bias.vector()};
    if (source == Source::kInput && kind_ == NormKind::kLayer) {
      arguments.mean = mean_.vector();
    }
    ASSERT_NO_FATAL_FAILURE(kBackward.run_guarded(arguments, launch));
    expect_exact(gradients, source);
  }

 private:
  [[nodiscard]] Norm norm() const { return {.kind = kind_, .weight = gain_.vector()}; }

  void expect_exact(Gradients& actual, Source source) const {
    std::vector<std::vector<Expected>> input(extents_.rows);
    std::vector<Expected> norm_weight(extents_.columns);
    std::vector<Expected> norm_bias(extents_.columns);
    std::vector<Expected> bias(extents_.columns);
    for (int row = 0; row < extents_.rows; ++row) {
      const double rstd = rstd_(0, row);
      const Row normalized = source == Source::kInput
                                 ? standardized(x_.row(row), mean_(0, row), rstd)
                                 : normalized_.row(row);
      const Row gradient = times(grad_output_.row(row), gain_.row(0));
      const Row exact = exact_input_gradient(gradient, normalized, rstd, kind_);
      const double slack = kFp32Error * (1 + rstd * largest_magnitude(gradient));
      for (int column = 0; column < extents_.columns; ++column) {
        input[row].push_back({exact[column] + grad_sum_(row, column), slack});
        norm_weight[column] += {grad_output_(row, column) * normalized[column]};
        norm_bias[column] += {grad_output_(row, column)};
        bias[column] += input[row].back();
      }
    }
    const auto input_at = [&](int row, int column) { return input[row][column]; };
    expect_matrix("grad_input", actual.input, input_at);
    expect_matrix("grad_input_copy", actual.input_copy, input_at);
    expect_vector("grad_norm_weight", actual.norm_weight, norm_weight);
    expect_vector("grad_norm_bias", actual.norm_bias, norm_bias);
    expect_vector("grad_bias", actual.bias, bias);
  }

  Extents extents_;
  NormKind kind_;
  GuardedMatrix x_ = extents_.matrix(DType::kBFloat16);
  GuardedMatrix gain_ = extents_.per_column(DType::kBFloat16);
  GuardedMatrix normalized_ = extents_.matrix(DType::kFloat32);
  GuardedMatrix mean_ = extents_.per_row(DType::kFloat32);
  GuardedMatrix rstd_ = extents_.per_row(DType::kFloat32);
  GuardedMatrix grad_output_ = extents_.matrix(DType::kBFloat16);
  GuardedMatrix grad_sum_ = extents_.matrix(DType::kFloat32);
};

class NormalizeBackwardOnGpu : public OnGpu {
 protected:
  void check(const Extents& extents, Launch launch = Launch::kDirectly) {
    for (const NormKind kind : {NormKind::kRms, NormKind::kLayer}) {
      SCOPED_TRACE(testing::Message() << (kind == NormKind::kRms ? "RMSNorm of " : "LayerNorm of ")
                                      << extents.rows << " x " << extents.columns);
      TrainingStep step(extents, kind, random_);
      ASSERT_NO_FATAL_FAILURE(step.check_forward());
      for (const Source source : {Source::kInput, Source::kNormalized}) {
        SCOPED_TRACE(source == Source::kInput ? "from the input" : "from the normalized rows");
        step.check_backward(source, launch);
      }
    }
  }
};

TEST_F(NormalizeBackwardOnGpu, RowsShareAWarp) { check({301, 24}); }
TEST_F(NormalizeBackwardOnGpu, WarpsShareARow) { check({37, 1000}); }
TEST_F(NormalizeBackwardOnGpu, CtasShareARow) { check({5, 17000}); }
TEST_F(NormalizeBackwardOnGpu, NoClusterHoldsARow) { check({5, 33000}); }
TEST_F(NormalizeBackwardOnGpu, EachCtaTakesSeveralRowsInTurn) { check({401, 4104}); }

TEST_F(NormalizeBackwardOnGpu, RowsMayHaveAnyWidthAndPadding) {
  check({301, 5});
  check({37, 1000, 3});
  check({5, 4099, 1});
}

// A sum of no terms has no slack.
TEST_F(NormalizeBackwardOnGpu, NoRowsSumToExactZeros) {
  check({0, 24});
  check({0, 17000});
}

TEST_F(NormalizeBackwardOnGpu, AGraphReplaysEveryPass) { check({3, 8200}, Launch::kInGraph); }

}  // namespace
}  // namespace freenorm
