// The attention block for one token in fp64, and how far a kernel's roundings may take it.
#pragma once

#include <algorithm>
#include <cmath>
#include <optional>
#include <vector>

#include "../device/exact_activations.h"
#include "../expected.h"
#include "../norm/exact_norm.h"

namespace freenorm {

inline constexpr int kAttentionHeadSize = 128;

// For a slack so small that the function strays furthest at its ends.
template <class Function>
Expected mapped(Expected x, Function function) {
  const double value = function(x.value);
  return {value, std::max(std::abs(function(x.value - x.slack) - value),
                          std::abs(function(x.value + x.slack) - value))};
}

// A row for each key, with all heads side by side.
struct ExactKeys {
  std::vector<Row> k;
  std::vector<Row> v;
};

struct ExactToken {
  double pre_mean = 0;
  double pre_rstd = 0;
  Row n;  // The pre-norm's output.
  Expected post_rstd;
  std::vector<Expected> normalized;
  std::vector<Expected> output;
};

struct ExactBlock {
  DType dtype;
  Activation activation;
  double scale;
  std::optional<NormKind> pre_norm;
  bool has_post_norm;
  bool inner_residual;
  bool outer_residual;
  Row pre_gain;
  Row pre_bias;
  Row post_gain;

  [[nodiscard]] ExactToken forward(const Row& q, const ExactKeys& keys) const {
    ExactToken token;
    Row& n = token.n = q;
    if (pre_norm) {
      const ExactNorm norm = exact_norm(q, *pre_norm);
      token.pre_mean = norm.mean;
      token.pre_rstd = norm.rstd;
      n = times(norm.normalized, pre_gain);
      std::ranges::transform(n, pre_bias, n.begin(), std::plus());
    }
    token.normalized = attend(n, keys);
    for (std::size_t i = 0; inner_residual && i < q.size(); ++i) {
      token.normalized[i] += {n[i], kFp32Error * (10 + std::abs(token.pre_mean) * token.pre_rstd)};
    }
    if (has_post_norm) {
      token.post_rstd = normalize(token.normalized);
    }
    for (std::size_t i = 0; i < q.size(); ++i) {
      const auto [value, slack] = token.normalized[i];
      Expected& output =
          token.output.emplace_back(Expected{value * post_gain[i], slack * std::abs(post_gain[i])});
      output += {outer_residual ? q[i] : 0};
    }
    return token;
  }

  // The tensor cores take n and the weights in 16 bits. Those roundings are independent, so they
  // add in quadrature; their plain sum would be wide enough to hide a missing key. Three times the
  // largest error of each is about seven standard deviations.
  [[nodiscard]] double spread() const { return 3 * rounding_of(dtype); }

  // Of one key, in the head that starts at column `first`.
  [[nodiscard]] Expected scaled_score(const Row& n, const Row& key, std::size_t first) const {
    double score = 0;
    double squares = 0;
    for (std::size_t i = first; i < first + kAttentionHeadSize; ++i) {
      const double term = scale * n[i] * key[i];
      score += term;
      squares += term * term;
    }
    return {score, ((pre_norm ? spread() : 0) + 10 * kFp32Error) * std::sqrt(squares)};
  }

  [[nodiscard]] Expected weight(Expected score) const {
    const auto [value, of_score] = mapped(score, definition_of(activation).exact);
    // The hardware's tanh is good to 2^-11, and fp16 has subnormals.
    const double of_activation = 0x1p-10 * std::abs(score.value) + 0x1p-24;
    return {value, of_score + of_activation + spread() * std::abs(value)};
  }

 private:
  [[nodiscard]] std::vector<Expected> attend(const Row& n, const ExactKeys& keys) const {
    std::vector<Expected> sums(n.size());
    for (std::size_t key = 0; key < keys.k.size(); ++key) {
      const Row& v = keys.v[key];
      for (std::size_t first = 0; first < n.size(); first += kAttentionHeadSize) {
        const auto [value, slack] = weight(scaled_score(n, keys.k[key], first));
        for (std::size_t i = first; i < first + kAttentionHeadSize; ++i) {
          sums[i].value += value * v[i];
          sums[i].slack += slack * slack * v[i] * v[i];
        }
      }
    }
    for (Expected& sum : sums) {
      sum.slack = std::sqrt(sum.slack);
    }
    return sums;
  }

  // RMSNorm in place. Returns the rstd.
  static Expected normalize(std::vector<Expected>& row) {
    double squares = 0;
    double doubt = 0;
    for (const auto [value, slack] : row) {
      squares += value * value;
      doubt += (std::abs(value) + slack / 2) * slack;
    }
    const auto count = static_cast<double>(row.size());
    const double rstd = 1 / std::sqrt(squares / count + Norm{}.eps);
    const double relative = doubt / count * rstd * rstd + 10 * kFp32Error;
    for (auto& [value, slack] : row) {
      slack = rstd * (slack + relative * std::abs(value));
      value *= rstd;
    }
    return {rstd, relative * rstd};
  }
};

}  // namespace freenorm
