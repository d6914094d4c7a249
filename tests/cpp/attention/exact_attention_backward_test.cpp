// The fp64 gradients that the kernel is compared with are those of the fp64 forward pass.
#include "exact_attention_backward.h"

#include <gtest/gtest.h>

#include <random>
#include <vector>

namespace freenorm {
namespace {

constexpr int kColumns = 2 * kAttentionHeadSize;
constexpr int kTokens = 2;
constexpr int kKeys = 3;

// One sequence, and a loss whose gradient by the output is `grad_output_`.
class ExactAttentionBackward : public testing::Test {
 protected:
  void expect_finite_differences() {
    ExactBackward backward(attention_);
    ExactKeyGradients grad_keys(kKeys, kColumns);
    for (int token = 0; token < kTokens; ++token) {
      const ExactToken saved = forward(token);
      expect_slope("q", q_[token],
                   backward.add_token(q_[token], keys_, saved, grad_output_[token], grad_keys));
    }
    for (int key = 0; key < kKeys; ++key) {
      expect_slope("k", keys_.k[key], grad_keys.k[key]);
      expect_slope("v", keys_.v[key], grad_keys.v[key]);
    }
    if (attention_.pre_norm) {
      expect_slope("pre_gain", attention_.pre_gain, backward.grad_pre_gain);
      expect_slope("pre_bias", attention_.pre_bias, backward.grad_pre_bias);
    }
    if (attention_.has_post_norm) {
      expect_slope("post_gain", attention_.post_gain, backward.grad_post_gain);
    }
  }

  // Along a random direction, in which an error in any element shows.
  void expect_slope(const char* name, Row& input, const NoisyRow& gradient) {
    constexpr double kStep = 1e-6;
    const Row start = input;
    const Row direction = row(0);
    const auto loss_at = [&](double distance) {
      for (int i = 0; i < kColumns; ++i) {
        input[i] = start[i] + distance * direction[i];
      }
      return loss();
    };
    const double difference = (loss_at(kStep) - loss_at(-kStep)) / (2 * kStep);
    input = start;
    double slope = 0;
    for (int i = 0; i < kColumns; ++i) {
      slope += gradient[i].value * direction[i];
    }
    EXPECT_NEAR(slope, difference, 1e-6 * (1 + std::abs(difference))) << name;
  }

  [[nodiscard]] ExactToken forward(int token) const {
    return attention_.forward(q_[token], keys_, kTokens - 1 - token);
  }

  [[nodiscard]] double loss() const {
    double sum = 0;
    for (int token = 0; token < kTokens; ++token) {
      const ExactToken result = forward(token);
      for (int i = 0; i < kColumns; ++i) {
        sum += result.output[i].value * grad_output_[token][i];
      }
    }
    return sum;
  }

  Row row(double mean, double deviation = 1) {
    Row values(kColumns);
    std::normal_distribution normal(mean, deviation);
    std::ranges::generate(values, [&] { return normal(random_); });
    return values;
  }

  std::vector<Row> rows(int count, double mean) {
    std::vector<Row> values(count);
    std::ranges::generate(values, [&] { return row(mean); });
    return values;
  }

  std::mt19937 random_{0};
  std::vector<Row> q_ = rows(kTokens, 0.5);
  std::vector<Row> grad_output_ = rows(kTokens, 0.3);
  ExactKeys keys_{rows(kKeys, 0), rows(kKeys, 0)};
  ExactNormAttention attention_{.dtype = DType::kBFloat16,
                                .activation = Activation::kGeluTanh,
                                .scale = -0.15,
                                .pre_norm = NormKind::kLayer,
                                .has_post_norm = true,
                                .inner_residual = true,
                                .outer_residual = true,
                                .pre_gain = row(1, 0.3),
                                .pre_bias = row(0, 0.3),
                                .post_gain = row(1, 0.3)};
};

TEST_F(ExactAttentionBackward, MatchesFiniteDifferencesForEachActivation) {
  for (const Definition& definition : definitions_with_identity()) {
    SCOPED_TRACE(definition.name);
    attention_.activation = definition.activation;
    expect_finite_differences();
  }
}

TEST_F(ExactAttentionBackward, MatchesFiniteDifferencesWithAnyOfTheNormsAndResiduals) {
  const std::optional<NormKind> pre_norms[]{std::nullopt, NormKind::kRms, NormKind::kLayer};
  for (int parts = 0; parts < 24; ++parts) {
    SCOPED_TRACE(testing::Message() << "parts " << parts);
    attention_.pre_norm = pre_norms[parts / 8];
    attention_.has_post_norm = (parts & 1) != 0;
    attention_.inner_residual = (parts & 2) != 0;
    attention_.outer_residual = (parts & 4) != 0;
    attention_.post_gain = attention_.has_post_norm ? row(1, 0.3) : Row(kColumns, 1);
    expect_finite_differences();
  }
}

// No head reads the second half of a key's row, whose gradient is then zero.
TEST_F(ExactAttentionBackward, MatchesFiniteDifferencesWithGroupedHeadsInAWindow) {
  attention_.activation = Activation::kNone;
  attention_.head_size = 64;
  attention_.group = 2;
  attention_.pre_eps = 0.5;
  attention_.post_eps = 2;
  keys_.window = {.left = 1, .right = 0};
  ASSERT_EQ(forward(0).seen_keys, (std::vector{0, 1}));
  ASSERT_EQ(forward(1).seen_keys, (std::vector{1, 2}));
  for (const bool softmax : {false, true}) {
    SCOPED_TRACE(testing::Message() << "softmax " << softmax);
    attention_.softmax = softmax;
    expect_finite_differences();
  }
}

}  // namespace
}  // namespace freenorm
