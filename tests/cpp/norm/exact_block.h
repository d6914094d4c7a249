// The steps of a block on one row in fp64, forward and backward. Each keeps a bound on how far fp32
// may stray from it.
#pragma once

#include "../support/expected.h"
#include "exact_norm.h"

namespace freenorm {

struct BoundedRow {
  Row values;
  double slack = 0;  // For each value.

  [[nodiscard]] Expected at(int column) const { return {values[column], slack}; }

  // The slack after one more step in fp32.
  [[nodiscard]] double next_slack() const { return slack + kFp32Error * largest_magnitude(values); }

  void operator+=(const Row& terms) {
    slack = next_slack() + kFp32Error * largest_magnitude(terms);
    std::ranges::transform(values, terms, values.begin(), std::plus());
  }

  void operator*=(const Row& factors) {
    slack = next_slack() * largest_magnitude(factors);
    values = times(values, factors);
  }

  // Returns the row's mean and rstd.
  std::pair<Expected, Expected> normalize(const Norm& norm) {
    const ExactNorm exact = exact_norm(values, norm.kind, norm.eps);
    const double before = next_slack();
    pass_through(exact.normalized, exact.normalized, exact.rstd);
    return {{exact.mean, before}, {exact.rstd, exact.rstd * slack + kFp32Error * exact.rstd}};
  }

  // Turns the gradient of a normalized row into that of the norm's input.
  void back_through(const Norm& norm, const Row& normalized, double rstd) {
    pass_through(exact_input_gradient(values, normalized, rstd, norm.kind), normalized, rstd);
  }

  // The same for a row that was rounded. The part of the gradient along that row is found with the
  // mean and the length that the row really has.
  void back_through_rounded(const Norm& norm, const Row& normalized, double rstd) {
    const Row centered = standardized(normalized, center_of(normalized, norm.kind), 1);
    const auto count = static_cast<double>(values.size());
    const double along =
        dot(values, centered) / (dot(normalized, normalized) + count * norm.eps * rstd * rstd);
    Row result = standardized(values, center_of(values, norm.kind), rstd);
    for (std::size_t i = 0; i < result.size(); ++i) {
      result[i] -= rstd * centered[i] * along;
    }
    pass_through(result, normalized, rstd);
  }

 private:
  // An error reaches a norm's result directly, through the mean, and along the normalized row.
  void pass_through(const Row& result, const Row& normalized, double rstd) {
    slack = next_slack() * rstd * (2 + largest_magnitude(normalized));
    values = result;
  }
};

}  // namespace freenorm
