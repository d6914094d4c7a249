// What a test of an MLP may vary, and one of its linear layers with its products in fp64.
#pragma once

#include <algorithm>
#include <cmath>
#include <optional>
#include <vector>

#include "../norm/exact_norm.h"
#include "freenorm/freenorm.h"
#include "gpu_checks.h"
#include "when.h"

namespace freenorm {

// By default, no extent is a whole number of boxes, and there is an odd number of rows of tiles.
struct MlpSetting {
  int rows = 301;
  int width = 72;
  int hidden = 328;
  int margin = 8;
  DType dtype = DType::kBFloat16;
  std::optional<DType> residual_dtype = {};
  NormKind kind = NormKind::kLayer;
  Activation activation = Activation::kSilu;
  bool is_gated = true;
  bool is_transposed = false;  // The weights.
  bool is_folded = false;
  bool has_biases = true;  // The linears, and a LayerNorm.
  bool skips_norm = false;
  bool saves_preactivations = true;  // If not, there is no backward pass.
  PlanRequest up = {.path = Path::kUnfused};
  PlanRequest down = {.path = Path::kUnfused};
  PlanRequest backward = {.path = Path::kUnfused};
  Launch backward_launch = Launch::kDirectly;

  [[nodiscard]] bool has_norm_weight() const { return !skips_norm; }
  [[nodiscard]] bool has_norm_bias() const {
    return !skips_norm && has_biases && kind == NormKind::kLayer;
  }

  [[nodiscard]] GuardedMatrix matrix(int height, int columns) const {
    return {height, columns, margin, dtype};
  }
};

using ExpectedRows = std::vector<std::vector<Expected>>;

// The operands may have been rounded by `rounding`. Such errors are independent and add in
// quadrature, and the slack is about ten deviations of their sum.
inline Expected expected_dot(const Row& a, const Row& b, double rounding) {
  double total = 0;
  double squares = 0;
  for (std::size_t i = 0; i < a.size(); ++i) {
    const double term = a[i] * b[i];
    total += term;
    squares += term * term;
  }
  const double in_fp32 = kFp32Error * std::sqrt(static_cast<double>(a.size()));
  return {total, (6 * rounding + in_fp32) * std::sqrt(squares)};
}

inline std::vector<Row> transposed(const std::vector<Row>& rows, int columns) {
  std::vector<Row> result(columns);
  for (const Row& row : rows) {
    for (int column = 0; column < columns; ++column) {
      result[column].push_back(row[column]);
    }
  }
  return result;
}

class GuardedLayer {
 public:
  GuardedLayer(const MlpSetting& setting, int n, int k, std::mt19937& random)
      : is_transposed_(setting.is_transposed),
        has_bias_(setting.has_biases),
        weight_(is_transposed_ ? setting.matrix(k, n) : setting.matrix(n, k)),
        folded_(is_transposed_ ? setting.matrix(k, n) : setting.matrix(n, k)),
        bias_(setting.matrix(1, n)),
        terms_(kFoldedTerms, n, setting.margin, DType::kFloat32) {
    weight_.randomize(1.5F / std::sqrt(static_cast<float>(std::max(k, 1))), random);
    bias_.randomize(0.5F, random);
    by_output_ = is_transposed_ ? transposed(weight_.rows(), n) : weight_.rows();
    by_input_ = transposed(by_output_, k);
  }

  // view() and folded() leave the output empty.
  [[nodiscard]] Linear view() const {
    return {.weight = in_layout(weight_), .bias = when(has_bias_, bias_.vector())};
  }

  [[nodiscard]] Linear folded(const Norm& norm) const {
    const FoldArguments arguments{.norm = norm,
                                  .weight = view().weight,
                                  .bias = view().bias,
                                  .folded_weight = in_layout(folded_),
                                  .terms = terms_.view()};
    EXPECT_EQ(fold(arguments, nullptr).message, "");
    return {.weight = in_layout(folded_), .terms = terms_.view()};
  }

  [[nodiscard]] ExpectedRows forward(const std::vector<Row>& inputs, double rounding) const {
    ExpectedRows result = products(inputs, by_output_, rounding);
    const Row bias = bias_.row(0);
    for (std::vector<Expected>& row : result) {
      for (std::size_t column = 0; has_bias_ && column < row.size(); ++column) {
        row[column] += {bias[column]};
      }
    }
    return result;
  }

  [[nodiscard]] ExpectedRows backward(const std::vector<Row>& gradients) const {
    return products(gradients, by_input_, 0);
  }

 private:
  static ExpectedRows products(const std::vector<Row>& rows, const std::vector<Row>& weights,
                               double rounding) {
    ExpectedRows result;
    for (const Row& row : rows) {
      std::ranges::transform(weights, result.emplace_back(weights.size()).begin(),
                             [&](const Row& each) { return expected_dot(row, each, rounding); });
    }
    return result;
  }

  [[nodiscard]] Matrix in_layout(const GuardedMatrix& stored) const {
    return is_transposed_ ? stored.view().transposed() : stored.view();
  }

  bool is_transposed_;
  bool has_bias_;
  GuardedMatrix weight_;
  GuardedMatrix folded_;
  GuardedMatrix bias_;
  GuardedMatrix terms_;
  std::vector<Row> by_output_;
  std::vector<Row> by_input_;
};

}  // namespace freenorm
