// A norm of one row and its backward pass in fp64, with no gain or bias: what the tests compare
// with.
#pragma once

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <vector>

#include "freenorm/norm.h"

namespace freenorm {

using Row = std::vector<double>;

inline double dot(const Row& a, const Row& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

inline Row times(Row row, const Row& factors) {
  std::ranges::transform(row, factors, row.begin(), std::multiplies());
  return row;
}

inline double largest_magnitude(const Row& row) {
  const auto [least, most] = std::ranges::minmax(row);
  return std::max(-least, most);
}

// What a norm of this kind subtracts.
inline double center_of(const Row& row, NormKind kind) {
  const double sum = std::reduce(row.begin(), row.end());
  return kind == NormKind::kLayer ? sum / static_cast<double>(row.size()) : 0;
}

struct ExactNorm {
  double mean;
  double rstd;
  Row normalized;
};

inline Row standardized(Row row, double mean, double rstd) {
  for (double& value : row) {
    value = (value - mean) * rstd;
  }
  return row;
}

inline ExactNorm exact_norm(const Row& x, NormKind kind, double eps = Norm{}.eps) {
  const double mean = center_of(x, kind);
  const Row centered = standardized(x, mean, 1);
  const double variance = dot(centered, centered) / static_cast<double>(x.size());
  const double rstd = 1 / std::sqrt(variance + eps);
  return {mean, rstd, standardized(x, mean, rstd)};
}

// `gradient` is that of the normalized row.
inline Row exact_input_gradient(const Row& gradient, const Row& normalized, double rstd,
                                NormKind kind) {
  const double projection = dot(gradient, normalized) / static_cast<double>(gradient.size());
  Row result = standardized(gradient, center_of(gradient, kind), rstd);
  for (std::size_t i = 0; i < result.size(); ++i) {
    result[i] -= rstd * normalized[i] * projection;
  }
  return result;
}

}  // namespace freenorm
