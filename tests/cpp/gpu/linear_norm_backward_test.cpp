// linear_norm_backward on a GPU, from what linear_norm saves for it.
#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <vector>

#include "../norm/exact_norm.h"
#include "../support/gpu_checks.h"
#include "freenorm/freenorm.h"

namespace freenorm {
namespace {

constexpr Entry<LinearNormArguments> kForward{plan_linear_norm, linear_norm};
constexpr Entry<LinearNormBackwardArguments> kBackward{plan_linear_norm_backward,
                                                       linear_norm_backward};

// No extent is a whole number of boxes.
constexpr int kM = 301;
constexpr int kK = 72;
constexpr std::array kNextWidths{136, 72};

struct Setting {
  Path path;
  int n;
  NormKind kind;
  DType dtype;
  DType stream_dtype;  // Of grad_sum and grad_input.
  int margin;

  [[nodiscard]] GuardedMatrix matrix(int rows, int columns) const {
    return {rows, columns, margin, dtype};
  }

  [[nodiscard]] double product_rounding() const {
    return path == Path::kUnfused ? unfused_rounding_of(dtype) : 0;
  }

  // So few SMs that some take several tiles, but enough for a row.
  [[nodiscard]] PlanRequest request() const {
    return {.path = path, .sm_count = path == Path::kOneTile ? 2 : 8};
  }
};

// A linear that reads the norm's output.
class NextLinear {
 public:
  // The gradient follows the output and has a mean, as noise alone would hide both corrections.
  NextLinear(const Setting& setting, int k, const GuardedMatrix& input, std::mt19937& random)
      : weight_(setting.matrix(k, setting.n)), grad_output_(setting.matrix(kM, k)) {
    const float deviation = 1 / std::sqrt(static_cast<float>(setting.n));
    weight_.randomize(deviation, random, 0.2F * deviation);
    weight_rows_ = weight_.rows();
    const std::vector<Row> inputs = input.rows();
    grad_output_.fill(
        [&](int row, int column) { return dot(inputs[row], weight_rows_[column]) + 0.5; });
  }

  [[nodiscard]] LinearGradient view() const { return {grad_output_.view(), weight_.view()}; }

  void add_input_gradient(int row, Row& gradient) const {
    int output = 0;
    for (const Row& weights : weight_rows_) {
      const double factor = grad_output_(row, output++);
      for (std::size_t column = 0; column < gradient.size(); ++column) {
        gradient[column] += factor * weights[column];
      }
    }
  }

 private:
  GuardedMatrix weight_;
  GuardedMatrix grad_output_;
  std::vector<Row> weight_rows_;
};

class TrainingStep {
 public:
  TrainingStep(const Setting& setting, std::mt19937& random)
      : setting_(setting),
        random_(random),
        gain_(setting.matrix(1, setting.n)),
        output_(setting.matrix(kM, setting.n)),
        normalized_(setting.matrix(kM, setting.n)),
        rstd_(1, kM, setting.margin, DType::kFloat32) {
    gain_.randomize(0.3F, random, 1);
  }

  void check_forward() {
    GuardedMatrix x = setting_.matrix(kM, kK);
    GuardedMatrix weight = setting_.matrix(setting_.n, kK);
    x.randomize(1, random_, 0.5F);
    weight.randomize(0.3F, random_, 0.03F);
    ASSERT_NO_FATAL_FAILURE(kForward.run_guarded({.x = x.view(),
                                                  .weight = weight.view(),
                                                  .norm = norm(),
                                                  .output = output_.view(),
                                                  .request = setting_.request(),
                                                  .normalized = normalized_.view(),
                                                  .rstd = rstd_.vector()}));
    const std::vector<Row> weights = weight.rows();
    std::vector<ExactNorm> exact;
    std::vector<double>
        shifts;  // The most by which the product's rounding moves a normalized value.
    for (const Row& input : x.rows()) {
      Row sum(setting_.n);
      std::ranges::transform(weights, sum.begin(), [&](const Row& row) { return dot(input, row); });
      exact.push_back(exact_norm(sum, setting_.kind));
      shifts.push_back(setting_.product_rounding() * largest_magnitude(sum) * exact.back().rstd);
    }
    // A fused kernel holds each value in fp16, around a pivot within a few deviations of the mean.
    const auto scaled = [&](int row, int column, double gain) {
      const double value = exact[row].normalized[column];
      return Expected{value * gain, (rounding_of(DType::kFloat16) + shifts[row]) *
                                        (std::abs(value) + 3) * std::abs(gain)};
    };
    expect_matrix("normalized", normalized_,
                  [&](int row, int column) { return scaled(row, column, 1); });
    expect_matrix("output", output_,
                  [&](int row, int column) { return scaled(row, column, gain_(0, column)); });
    expect_matrix("rstd", rstd_, [&](int, int row) {
      return Expected{exact[row].rstd, (1e-4 + shifts[row]) * exact[row].rstd};
    });
  }

  void check_backward(Launch launch) {
    const std::array next{NextLinear(setting_, kNextWidths[0], output_, random_),
                          NextLinear(setting_, kNextWidths[1], output_, random_)};
    const std::array linears{next[0].view(), next[1].view()};
    GuardedMatrix grad_sum(kM, setting_.n, setting_.margin, setting_.stream_dtype);
    GuardedMatrix grad_input(kM, setting_.n, setting_.margin, setting_.stream_dtype);
    grad_sum.randomize(0.5F, random_);
    ASSERT_NO_FATAL_FAILURE(kBackward.run_guarded({.linears = linears,
                                                   .normalized = normalized_.view(),
                                                   .rstd = rstd_.vector(),
                                                   .norm = norm(),
                                                   .grad_sum = grad_sum.view(),
                                                   .grad_input = grad_input.view(),
                                                   .request = setting_.request()},
                                                  launch));
    // A fused kernel holds the gradient in 16 bits around a pivot, and may round it again before
    // it adds grad_sum.
    const double error = setting_.path == Path::kUnfused ? 1e-4 + 3 * setting_.product_rounding()
                                                         : 3 * rounding_of(setting_.dtype);
    std::vector<Row> exact;
    std::vector<double> slack;
    for (int row = 0; row < kM; ++row) {
      Row gradient(setting_.n);
      for (const NextLinear& linear : next) {
        linear.add_input_gradient(row, gradient);
      }
      gradient = times(gradient, gain_.row(0));
      exact.push_back(
          exact_input_gradient(gradient, normalized_.row(row), rstd_(0, row), setting_.kind));
      slack.push_back(error * rstd_(0, row) * largest_magnitude(gradient));
    }
    expect_matrix("grad_input", grad_input, [&](int row, int column) {
      return Expected{exact[row][column] + grad_sum(row, column), slack[row]};
    });
  }

 private:
  [[nodiscard]] Norm norm() const { return {.kind = setting_.kind, .weight = gain_.vector()}; }

  Setting setting_;
  std::mt19937& random_;
  GuardedMatrix gain_;
  GuardedMatrix output_;
  GuardedMatrix normalized_;
  GuardedMatrix rstd_;
};

// One value dominates each row, and the gradient lies in its column alone. Nearly all of it then
// cancels, and what remains is less than the rounding of that value.
void check_dominated_rows(const Setting& setting, std::mt19937& random) {
  constexpr double kGradient = 256;  // Keeps the results clear of fp16's subnormals.
  const auto dominant = [&](int row) { return row % kK * (setting.n - 1) / (kK - 1); };
  std::vector<ExactNorm> norms;
  std::vector<Row> exact;
  for (int row = 0; row < kM; ++row) {
    Row x(setting.n);
    Row gradient(setting.n);
    std::ranges::generate(x, [&] { return std::normal_distribution()(random); });
    x[dominant(row)] = 500 + row;
    gradient[dominant(row)] = kGradient;
    const ExactNorm& norm = norms.emplace_back(exact_norm(x, setting.kind));
    exact.push_back(exact_input_gradient(gradient, norm.normalized, norm.rstd, setting.kind));
  }
  GuardedMatrix grad_output = setting.matrix(kM, kK);
  GuardedMatrix weight = setting.matrix(kK, setting.n);
  GuardedMatrix normalized = setting.matrix(kM, setting.n);
  GuardedMatrix rstd(1, kM, setting.margin, DType::kFloat32);
  GuardedMatrix grad_input(kM, setting.n, setting.margin, setting.stream_dtype);
  grad_output.fill([](int row, int column) { return column == row % kK ? kGradient : 0; });
  weight.fill([&](int row, int column) { return column == dominant(row) ? 1 : 0; });
  normalized.fill([&](int row, int column) { return norms[row].normalized[column]; });
  rstd.fill([&](int, int row) { return norms[row].rstd; });
  const std::array linears{LinearGradient{grad_output.view(), weight.view()}};
  ASSERT_NO_FATAL_FAILURE(kBackward.run_guarded({.linears = linears,
                                                 .normalized = normalized.view(),
                                                 .rstd = rstd.vector(),
                                                 .norm = {.kind = setting.kind},
                                                 .grad_input = grad_input.view(),
                                                 .request = setting.request(),
                                                 .corrects_rounding = true}));
  // As shares of the terms that cancel: the error of the sums, and the rounding of the values that
  // LayerNorm's mean has moved. Without the correction it would be a whole rounding.
  const double rounding = rounding_of(setting.dtype);
  const double share = 3e-5 + 4 * rounding / setting.n;
  expect_matrix("grad_input", grad_input, [&](int row, int column) {
    const double value = exact[row][column];
    return Expected{value, 5 * rounding * std::abs(value) + share * kGradient * norms[row].rstd};
  });
}

class LinearNormBackwardOnGpu : public OnGpu {
 protected:
  void check(Path path, int n, Launch launch = Launch::kDirectly, int margin = 8) {
    for_each_setting(path, n, margin, [&](const Setting& setting) {
      TrainingStep step(setting, random_);
      ASSERT_NO_FATAL_FAILURE(step.check_forward());
      step.check_backward(launch);
    });
  }

  void check_correction(Path path, int n) {
    for_each_setting(path, n, 8,
                     [&](const Setting& setting) { check_dominated_rows(setting, random_); });
  }

 private:
  template <class Check>
  void for_each_setting(Path path, int n, int margin, Check check_one) {
    if (path != Path::kUnfused && major_ != 9) {
      GTEST_SKIP() << "needs a Hopper GPU";
    }
    using enum DType;
    for (const Setting& setting :
         {Setting{path, n, NormKind::kRms, kBFloat16, kBFloat16, margin},
          Setting{path, n, NormKind::kLayer, kBFloat16, kFloat32, margin},
          Setting{path, n, NormKind::kLayer, kFloat16, kFloat16, margin}}) {
      SCOPED_TRACE(testing::Message() << (setting.kind == NormKind::kRms ? "RMSNorm" : "LayerNorm")
                                      << (setting.dtype == kFloat16 ? " in fp16" : " in bf16"));
      ASSERT_NO_FATAL_FAILURE(check_one(setting));
    }
  }
};

TEST_F(LinearNormBackwardOnGpu, OneTileSpansARow) { check(Path::kOneTile, 200); }
TEST_F(LinearNormBackwardOnGpu, AClusterSharesARow) { check(Path::kCluster, 520); }
TEST_F(LinearNormBackwardOnGpu, TheGridSharesARow) { check(Path::kGlobal, 1032); }
TEST_F(LinearNormBackwardOnGpu, TheUnfusedPathAgrees) { check(Path::kUnfused, 520); }
TEST_F(LinearNormBackwardOnGpu, TheUnfusedPathTakesMisalignedRows) {
  check(Path::kUnfused, 203, Launch::kDirectly, 3);
}

TEST_F(LinearNormBackwardOnGpu, OneTileCorrectsRounding) { check_correction(Path::kOneTile, 200); }
TEST_F(LinearNormBackwardOnGpu, AClusterCorrectsRounding) { check_correction(Path::kCluster, 520); }
TEST_F(LinearNormBackwardOnGpu, TheGridCorrectsRounding) { check_correction(Path::kGlobal, 1032); }
TEST_F(LinearNormBackwardOnGpu, TheUnfusedPathCorrectsRounding) {
  check_correction(Path::kUnfused, 520);
}

TEST_F(LinearNormBackwardOnGpu, AGraphReplaysAFusedKernel) {
  check(Path::kGlobal, 520, Launch::kInGraph);
}
TEST_F(LinearNormBackwardOnGpu, AGraphReplaysTheUnfusedPath) {
  check(Path::kUnfused, 200, Launch::kInGraph);
}

}  // namespace
}  // namespace freenorm
