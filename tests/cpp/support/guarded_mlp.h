// An MLP in guarded memory. Each operation is compared with fp64 on what the one before it wrote,
// so that the bounds stay tight.
#pragma once

#include <algorithm>
#include <cmath>
#include <optional>
#include <vector>

#include "../device/exact_activations.h"
#include "freenorm/freenorm.h"
#include "guarded_layer.h"

namespace freenorm {

class GuardedMlp {
 public:
  GuardedMlp(const MlpSetting& setting, std::mt19937& random)
      : setting_(setting),
        x_(setting.matrix(setting.rows, setting.width)),
        gain_(setting.matrix(1, setting.width)),
        norm_bias_(setting.matrix(1, setting.width)),
        hidden_(setting.matrix(setting.rows, setting.hidden)),
        residual_(setting.rows, setting.width, setting.margin,
                  setting.residual_dtype.value_or(setting.dtype)),
        grad_output_(setting.matrix(setting.rows, setting.width)),
        down_(setting, setting.width, setting.hidden, random) {
    x_.randomize(2, random, 1);
    std::normal_distribution gain(1.0F, 0.3F);
    gain_.fill([&](int, int) { return setting.has_norm_weight() ? gain(random) : 1; });
    norm_bias_.randomize(0.3F, random);
    residual_.randomize(1, random);
    grad_output_.randomize(1, random);
    for (int i = 0; i < (setting.is_gated ? 2 : 1); ++i) {
      first_.emplace_back(setting, random);
    }
  }

  void check() {
    ASSERT_NO_FATAL_FAILURE(check_hidden());
    ASSERT_NO_FATAL_FAILURE(check_output());
    if (setting_.saves_preactivations) {
      ASSERT_NO_FATAL_FAILURE(check_activation_backward());
      if (!setting_.skips_norm && setting_.width > 0) {
        check_norm_backward();
      }
    }
  }

 private:
  // One of the linears that read the norm, and what is computed for it.
  struct FirstLayer : GuardedLayer {
    FirstLayer(const MlpSetting& setting, std::mt19937& random)
        : GuardedLayer(setting, setting.hidden, setting.width, random),
          preactivation(setting.matrix(setting.rows, setting.hidden)),
          grad(setting.matrix(setting.rows, setting.hidden)),
          grad_bias(1, setting.hidden, setting.margin, DType::kFloat32) {}

    GuardedMatrix preactivation;
    GuardedMatrix grad;
    GuardedMatrix grad_bias;
  };

  // Of the kernels' activations and slopes, and of subnormals in fp16.
  static constexpr double kApproximation = 2e-5;

  // Our plain GEMM and cuBLASLt are both on the unfused path, and only a tile tells them apart.
  static void run_norm_linear(const NormLinearArguments& arguments) {
    Plan plan;
    ASSERT_EQ(plan_norm_linear(arguments, plan).message, "");
    if (arguments.request.path == Path::kUnfused) {
      ASSERT_EQ(plan.tile_rows, arguments.request.tile_rows);
    }
    Entry<NormLinearArguments>{plan_norm_linear, norm_linear}.run_guarded(arguments);
  }

  [[nodiscard]] double rounding() const { return rounding_of(setting_.dtype); }

  [[nodiscard]] Expected rounded(Expected exact) const {
    return {exact.value, exact.slack + rounding() * (std::abs(exact.value) + exact.slack)};
  }

  static Expected multiplied(Expected a, Expected b) {
    return {a.value * b.value,
            a.slack * (std::abs(b.value) + b.slack) + std::abs(a.value) * b.slack};
  }

  static Expected approximately(double value) {
    return {value, kApproximation * (1 + std::abs(value))};
  }

  [[nodiscard]] Expected activated(Expected input) const {
    const Activation activation = setting_.activation;
    const double steepest =
        activation == Activation::kRelu2 ? 2 * (std::abs(input.value) + input.slack) : 1.5;
    Expected result = approximately(definition_of(activation).exact(input.value));
    result.slack += steepest * input.slack;
    return result;
  }

  [[nodiscard]] Norm norm() const {
    return {.kind = setting_.kind,
            .weight = when(setting_.has_norm_weight(), gain_.vector()),
            .bias = when(setting_.has_norm_bias(), norm_bias_.vector())};
  }

  [[nodiscard]] std::vector<Row> exact_inputs() const {
    std::vector<Row> rows = x_.rows();
    for (Row& row : rows) {
      if (!setting_.skips_norm) {
        row = times(exact_norm(row, setting_.kind).normalized, gain_.row(0));
      }
      if (setting_.has_norm_bias()) {
        std::ranges::transform(row, norm_bias_.row(0), row.begin(), std::plus());
      }
    }
    return rows;
  }

  void check_hidden() {
    std::vector<Linear> linears;
    for (FirstLayer& layer : first_) {
      linears.push_back(setting_.is_folded ? layer.folded(norm()) : layer.view());
      linears.back().preactivation =
          when(setting_.saves_preactivations, layer.preactivation.view());
    }
    linears.front().output = hidden_.view();
    ASSERT_NO_FATAL_FAILURE(
        run_norm_linear({.x = x_.view(),
                         .norm = setting_.is_folded ? Norm{.kind = setting_.kind} : norm(),
                         .linears = linears,
                         .activation = setting_.activation,
                         .request = setting_.up,
                         .skips_norm = setting_.skips_norm,
                         .is_gated = setting_.is_gated}));
    std::vector<ExpectedRows> products;
    for (FirstLayer& layer : first_) {
      products.push_back(layer.forward(exact_inputs(), setting_.skips_norm ? 0 : rounding()));
      if (setting_.saves_preactivations) {
        expect_matrix("preactivation", layer.preactivation,
                      [&](int row, int column) { return products.back()[row][column]; });
      }
    }
    expect_matrix("hidden", hidden_, [&](int row, int column) {
      const Expected result = activated(rounded(products.front()[row][column]));
      return setting_.is_gated ? multiplied(rounded(result), rounded(products.back()[row][column]))
                               : result;
    });
  }

  void check_output() {
    GuardedMatrix output = setting_.matrix(setting_.rows, setting_.width);
    Linear linear = down_.view();
    linear.output = output.view();
    ASSERT_NO_FATAL_FAILURE(run_norm_linear({.x = hidden_.view(),
                                             .linears = {&linear, 1},
                                             .request = setting_.down,
                                             .skips_norm = true,
                                             .residual = residual_.view()}));
    const ExpectedRows products = down_.forward(hidden_.rows(), 0);
    expect_matrix("output", output, [&](int row, int column) {
      Expected sum = products[row][column];
      sum += {residual_(row, column)};
      return sum;
    });
  }

  void check_activation_backward() {
    const auto projection = [&](const FirstLayer& layer) {
      return Projection{layer.preactivation.view(), layer.grad.view(),
                        when(setting_.has_biases, layer.grad_bias.vector())};
    };
    FirstLayer& input = first_.front();
    FirstLayer& up = first_.back();
    constexpr Entry<LinearActivationBackwardArguments> kEntry{plan_linear_activation_backward,
                                                              linear_activation_backward};
    ASSERT_NO_FATAL_FAILURE(kEntry.run_guarded({.down = {grad_output_.view(), down_.view().weight},
                                                .activation = setting_.activation,
                                                .up = projection(up),
                                                .gate = when(setting_.is_gated, projection(input)),
                                                .request = setting_.backward},
                                               setting_.backward_launch));
    const ExpectedRows products = down_.backward(grad_output_.rows());
    expect_gradients("the activation's input", input, [&](int row, int column) {
      Expected grad = rounded(products[row][column]);
      if (setting_.is_gated) {
        grad = rounded(multiplied(grad, {up.preactivation(row, column)}));
      }
      const double slope = exact_slope(setting_.activation, input.preactivation(row, column));
      return multiplied(grad, approximately(slope));
    });
    if (setting_.is_gated) {
      expect_gradients("the factor", up, [&](int row, int column) {
        return multiplied(rounded(products[row][column]),
                          rounded(activated({input.preactivation(row, column)})));
      });
    }
  }

  template <class ExpectedAt>
  void expect_gradients(const char* name, FirstLayer& layer, ExpectedAt expected_at) {
    SCOPED_TRACE(name);
    expect_matrix("grad", layer.grad, [&](int row, int column) {
      Expected expected = expected_at(row, column);
      expected.slack += setting_.width > 0 ? kApproximation : 0;
      return expected;
    });
    if (setting_.has_biases) {
      // The terms may be summed before they are rounded.
      const Row ones(setting_.rows, 1);
      const std::vector<Row> columns = transposed(layer.grad.rows(), setting_.hidden);
      expect_matrix("grad_bias", layer.grad_bias, [&](int, int column) {
        Expected sum = expected_dot(columns[column], ones, rounding());
        sum.slack += setting_.rows * setting_.width > 0 ? kApproximation : 0;
        return sum;
      });
    }
  }

  void check_norm_backward() {
    std::vector<ExactNorm> norms;
    for (const Row& row : x_.rows()) {
      norms.push_back(exact_norm(row, setting_.kind));
    }
    GuardedMatrix normalized = setting_.matrix(setting_.rows, setting_.width);
    GuardedMatrix grad_input = setting_.matrix(setting_.rows, setting_.width);
    GuardedMatrix rstd(1, setting_.rows, setting_.margin, DType::kFloat32);
    normalized.fill([&](int row, int column) { return norms[row].normalized[column]; });
    rstd.fill([&](int, int row) { return norms[row].rstd; });
    std::vector<LinearGradient> linears;
    std::vector<Row> gradients(setting_.rows, Row(setting_.width));
    for (const FirstLayer& layer : first_) {
      linears.push_back({layer.grad.view(), layer.view().weight});
      const ExpectedRows products = layer.backward(layer.grad.rows());
      for (int row = 0; row < setting_.rows; ++row) {
        std::ranges::transform(gradients[row], products[row], gradients[row].begin(),
                               [](double sum, Expected term) { return sum + term.value; });
      }
    }
    const bool fuses = setting_.backward.path == Path::kOneTile && setting_.width <= 256;
    constexpr Entry<LinearNormBackwardArguments> kEntry{plan_linear_norm_backward,
                                                        linear_norm_backward};
    ASSERT_NO_FATAL_FAILURE(
        kEntry.run_guarded({.linears = linears,
                            .normalized = normalized.view(),
                            .rstd = rstd.vector(),
                            .norm = norm(),
                            .grad_sum = grad_output_.view(),
                            .grad_input = grad_input.view(),
                            .request = {.path = fuses ? Path::kOneTile : Path::kUnfused}}));
    // A fused kernel holds the gradient in 16 bits around a pivot, and may round it again.
    const double error = fuses ? 3 * rounding() : 1e-4 + 3 * unfused_rounding_of(setting_.dtype);
    std::vector<double> slack;
    for (int row = 0; row < setting_.rows; ++row) {
      const Row gradient = times(gradients[row], gain_.row(0));
      slack.push_back(error * rstd(0, row) * largest_magnitude(gradient));
      gradients[row] =
          exact_input_gradient(gradient, normalized.row(row), rstd(0, row), setting_.kind);
    }
    expect_matrix("grad_input", grad_input, [&](int row, int column) {
      return Expected{gradients[row][column] + grad_output_(row, column), slack[row]};
    });
  }

  MlpSetting setting_;
  GuardedMatrix x_;
  GuardedMatrix gain_;  // Ones, if the norm has no weight.
  GuardedMatrix norm_bias_;
  GuardedMatrix hidden_;
  GuardedMatrix residual_;
  GuardedMatrix grad_output_;
  GuardedLayer down_;
  std::vector<FirstLayer> first_;  // Any gate, and then the up projection.
};

}  // namespace freenorm
