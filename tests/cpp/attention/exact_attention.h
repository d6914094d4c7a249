// Attention with its norms for one token in fp64, and how far a kernel's roundings may take it.
#pragma once

#include <algorithm>
#include <cmath>
#include <optional>
#include <vector>

#include "../device/exact_activations.h"
#include "../norm/exact_norm.h"
#include "../support/expected.h"
#include "freenorm/attention.h"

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
  Window window = {};

  // By the query that has so many others after it in its sequence.
  [[nodiscard]] std::vector<int> seen(int later_queries) const {
    const auto count = static_cast<int>(k.size());
    const int own = count - 1 - later_queries;
    const auto reaches = [](std::int64_t side, int distance) {
      return side == Window::kUnbounded || distance <= side;
    };
    std::vector<int> keys;
    for (int key = 0; key < count; ++key) {
      if (reaches(window.left, own - key) && reaches(window.right, key - own)) {
        keys.push_back(key);
      }
    }
    return keys;
  }
};

struct ExactToken {
  double pre_mean = 0;
  double pre_rstd = 0;
  Row n;  // The pre-norm's output.
  std::vector<int> seen_keys;
  std::vector<Expected> lse;  // Softmax's LSE for each head, to base e.
  std::vector<Expected> attended;
  Expected post_rstd;
  std::vector<Expected> normalized;
  std::vector<Expected> output;
};

struct ExactNormAttention {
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
  int head_size = kAttentionHeadSize;
  int group = 1;  // The heads of q that share one of k.
  bool softmax = false;
  double pre_eps = Norm{}.eps;
  double post_eps = Norm{}.eps;
  bool rounds_attended = false;  // It goes through memory on its way to the post-norm.

  [[nodiscard]] ExactToken forward(const Row& q, const ExactKeys& keys, int later_queries) const {
    ExactToken token;
    Row& n = token.n = q;
    if (pre_norm) {
      const ExactNorm norm = exact_norm(q, *pre_norm, pre_eps);
      token.pre_mean = norm.mean;
      token.pre_rstd = norm.rstd;
      n = times(norm.normalized, pre_gain);
      std::ranges::transform(n, pre_bias, n.begin(), std::plus());
    }
    token.seen_keys = keys.seen(later_queries);
    for (int head = 0; head < heads(); ++head) {
      attend(token, keys, head);
    }
    token.normalized = token.attended;
    const double rounding = rounding_of(dtype);
    for (auto& [value, slack] : token.normalized) {
      slack += rounds_attended ? rounding * (std::abs(value) + slack) : 0;
    }
    // The kernels add each residual in 16 bits.
    for (std::size_t i = 0; inner_residual && i < q.size(); ++i) {
      const double of_norm = kFp32Error * (10 + std::abs(token.pre_mean) * token.pre_rstd);
      token.normalized[i] += {n[i], of_norm + (pre_norm ? rounding * std::abs(n[i]) : 0)};
    }
    if (has_post_norm) {
      token.post_rstd = normalize(token.normalized);
    }
    for (std::size_t i = 0; i < q.size(); ++i) {
      const auto [value, slack] = token.normalized[i];
      Expected& output =
          token.output.emplace_back(Expected{value * post_gain[i], slack * std::abs(post_gain[i])});
      if (outer_residual) {
        output += {q[i], rounding * std::abs(output.value)};
      }
    }
    return token;
  }

  [[nodiscard]] int heads() const { return static_cast<int>(pre_gain.size()) / head_size; }

  // query_column and key_column give the first column of a head of q, and of the head of k or v
  // that it reads.
  [[nodiscard]] int query_column(int head) const { return head * head_size; }
  [[nodiscard]] int key_column(int head) const { return head / group * head_size; }

  // The tensor cores take n and the probs in 16 bits. Those roundings are independent, so they add
  // in quadrature; their plain sum would be wide enough to hide a missing key. Three times the
  // largest error of each is about seven standard deviations.
  [[nodiscard]] double spread() const { return 3 * rounding_of(dtype); }

  [[nodiscard]] Expected scaled_score(const Row& n, const Row& key, int head) const {
    double score = 0;
    double squares = 0;
    for (int i = 0; i < head_size; ++i) {
      const double term = scale * n[query_column(head) + i] * key[key_column(head) + i];
      score += term;
      squares += term * term;
    }
    return {score, ((pre_norm ? spread() : 0) + 10 * kFp32Error) * std::sqrt(squares)};
  }

  [[nodiscard]] Expected prob(Expected score, Expected lse) const {
    if (softmax) {
      const double value = std::exp(score.value - lse.value);
      return {value, (std::hypot(score.slack, lse.slack) + spread()) * value + 0x1p-24};
    }
    const auto [value, of_score] = mapped(score, definition_of(activation).exact);
    // The hardware's tanh is good to 2^-11, and fp16 has subnormals.
    const double of_activation = 0x1p-10 * std::abs(score.value) + 0x1p-24;
    return {value, of_score + of_activation + spread() * std::abs(value)};
  }

 private:
  // Errors add in full, as the heavy keys lean towards n and so feel its roundings alike.
  static Expected lse_of(const std::vector<Expected>& scores) {
    double sum = 0;
    double doubt = 0;
    for (const auto [value, slack] : scores) {
      sum += std::exp(value);
      doubt += std::exp(value) * slack;
    }
    return {std::log(sum), (scores.empty() ? 0 : doubt / sum) + 10 * kFp32Error};
  }

  // Appends a head to the token's `lse` and `attended`.
  void attend(ExactToken& token, const ExactKeys& keys, int head) const {
    std::vector<Expected> scores(token.seen_keys.size());
    std::ranges::transform(token.seen_keys, scores.begin(),
                           [&](int key) { return scaled_score(token.n, keys.k[key], head); });
    token.lse.push_back(softmax ? lse_of(scores) : Expected{});
    std::vector<Expected> sums(head_size);
    for (std::size_t each = 0; each < scores.size(); ++each) {
      const auto [value, slack] = prob(scores[each], token.lse.back());
      const double* v = &keys.v[token.seen_keys[each]][key_column(head)];
      for (int i = 0; i < head_size; ++i) {
        sums[i].value += value * v[i];
        sums[i].slack += slack * slack * v[i] * v[i];
      }
    }
    for (const auto [value, squared_slack] : sums) {
      token.attended.push_back({value, std::sqrt(squared_slack)});
    }
  }

  // RMSNorm in place. Returns the rstd.
  Expected normalize(std::vector<Expected>& row) const {
    double squares = 0;
    double doubt = 0;
    for (const auto [value, slack] : row) {
      squares += value * value;
      doubt += (std::abs(value) + slack / 2) * slack;
    }
    const auto count = static_cast<double>(row.size());
    const double rstd = 1 / std::sqrt(squares / count + post_eps);
    const double relative = doubt / count * rstd * rstd + 10 * kFp32Error;
    for (auto& [value, slack] : row) {
      slack = rstd * (slack + relative * std::abs(value));
      value *= rstd;
    }
    return {rstd, relative * rstd};
  }
};

}  // namespace freenorm
