// The tensors of one call of the attention block on a GPU, and the check of its results.
#pragma once

#include <cmath>
#include <optional>
#include <random>
#include <vector>

#include "attention_setting.h"
#include "exact_attention.h"
#include "guarded_heads.h"

namespace freenorm {

template <class Value>
std::optional<Value> when(bool is_present, Value value) {
  return is_present ? std::optional(value) : std::nullopt;
}

class AttentionCall {
 public:
  AttentionCall(const AttentionSetting& setting, std::mt19937& random)
      : setting_(setting), random_(random) {
    // Scores then have a deviation of about 1, and the attention is as large as its residual.
    const double v_deviation = 1.5 / std::sqrt(setting.keys);
    k_.fill([&](int, int) { return noise(); });
    v_.fill([&](int, int) { return v_deviation * noise(); });
    const auto fill = [&](GuardedMatrix& parameter, bool is_used, double neutral) {
      const double deviation = is_used ? 0.3 : 0;
      parameter.fill([&](int, int) { return neutral + deviation * noise(); });
    };
    fill(pre_gain_, setting.pre_norm && setting.has_pre_gain, 1);
    fill(pre_bias_, setting.pre_norm && setting.has_pre_bias, 0);
    fill(post_gain_, setting.has_post_norm && setting.has_post_gain, 1);
    renew(setting.offsets);
  }

  // Gives the same memory as many new offsets, a new q, and poisoned results.
  void renew(const std::vector<int>& offsets) {
    setting_.offsets = offsets;
    setting_.index_type == IndexType::kInt32 ? upload<std::int32_t>(offsets)
                                             : upload<std::int64_t>(offsets);
    // Heads and tokens differ in their moments, so that none can stand in for another. Padding is
    // NaN, which the last tile of a sequence reads and must keep to itself.
    q_.fill([&](int token, int column) {
      const int head = column / kAttentionHeadSize;
      const double value = (0.6 + 0.1 * (token % 7)) * noise() + 0.3 * (head % 3);
      const bool is_nan = setting_.is_padding(token) || setting_.is_in_nan_sequence(token);
      return is_nan ? NAN : setting_.q_mean + value;
    });
    const auto poison = [&](int token) { return setting_.is_padding(token) ? kUntouched : NAN; };
    output_.fill([](int, int) { return NAN; });
    normalized_.fill([&](int token, int) { return poison(token); });
    for (GuardedMatrix* statistic : {&pre_mean_, &pre_rstd_, &post_rstd_}) {
      statistic->fill([&](int, int token) { return poison(token); });
    }
  }

  [[nodiscard]] FlashNormAttentionArguments arguments() const {
    const auto affine = [](bool is_present, const GuardedMatrix& parameter) {
      return when(is_present, ConstVector(parameter.vector()));
    };
    const Offsets offsets{offsets_.get(), setting_.index_type, setting_.sequences() + 1};
    const Norm pre_norm{setting_.pre_norm.value_or(NormKind::kRms),
                        affine(setting_.has_pre_gain, pre_gain_),
                        affine(setting_.has_pre_bias, pre_bias_)};
    const Norm post_norm{NormKind::kRms, affine(setting_.has_post_gain, post_gain_)};
    return {.inputs = {q_.view(), keys_view(k_), keys_view(v_), when(setting_.is_packed(), offsets),
                       setting_.activation, setting_.scale},
            .norms = {when(setting_.pre_norm.has_value(), pre_norm),
                      when(setting_.has_post_norm, post_norm), setting_.inner_residual,
                      setting_.outer_residual},
            .output = output_.view(),
            .normalized = when(saves_post_norm(), normalized_.view()),
            .pre_mean = when(saves_pre_norm(), pre_mean_.vector()),
            .pre_rstd = when(saves_pre_norm(), pre_rstd_.vector()),
            .post_rstd = when(saves_post_norm(), post_rstd_.vector()),
            .request = {.path = setting_.path, .sm_count = setting_.teams * setting_.heads}};
  }

  [[nodiscard]] GdpaArguments gdpa_arguments() const {
    const FlashNormAttentionArguments block = arguments();
    return {block.inputs, block.output, block.request};
  }

  void check_results() {
    const std::vector<ExactToken> exact = exact_tokens();
    output_.expect("output", [&](int token, int column) {
      return setting_.is_padding(token) ? Expected{0} : exact[token].output[column];
    });
    const auto expect_statistic = [&](const char* name, GuardedMatrix& actual, auto expected_of) {
      expect_matrix(name, actual, [&](int, int token) {
        return setting_.is_padding(token) ? Expected{kUntouched} : expected_of(exact[token]);
      });
    };
    if (saves_pre_norm()) {
      expect_statistic("pre_mean", pre_mean_, [](const ExactToken& token) {
        return Expected{token.pre_mean, kFp32Error * (std::abs(token.pre_mean) + 3)};
      });
      expect_statistic("pre_rstd", pre_rstd_, [](const ExactToken& token) {
        return Expected{token.pre_rstd, 1e-4 * token.pre_rstd};
      });
    }
    if (saves_post_norm()) {
      expect_statistic("post_rstd", post_rstd_,
                       [](const ExactToken& token) { return token.post_rstd; });
      normalized_.expect("normalized", [&](int token, int column) {
        return setting_.is_padding(token) ? Expected{kUntouched} : exact[token].normalized[column];
      });
    }
  }

  // In place of a forward pass. `exact` is empty for padding, where NaNs are left.
  void save(const std::vector<ExactToken>& exact) {
    normalized_.fill([&](int token, int column) {
      return setting_.is_padding(token) ? NAN : exact[token].normalized[column].value;
    });
    const auto fill = [&](GuardedMatrix& statistic, auto value_of) {
      statistic.fill([&](int, int token) {
        return setting_.is_padding(token) ? NAN : value_of(exact[token]);
      });
    };
    fill(pre_mean_, [](const ExactToken& token) { return token.pre_mean; });
    fill(pre_rstd_, [](const ExactToken& token) { return token.pre_rstd; });
    fill(post_rstd_, [](const ExactToken& token) { return token.post_rstd.value; });
  }

  [[nodiscard]] const AttentionSetting& setting() const { return setting_; }
  [[nodiscard]] Row q(int token) const { return q_.token(token); }

  [[nodiscard]] ExactKeys keys(int sequence) const {
    const int entry = setting_.shares_keys ? 0 : sequence;
    return {k_.entry(entry), v_.entry(entry)};
  }

  [[nodiscard]] ExactBlock exact_block() const {
    return {setting_.dtype,
            setting_.activation,
            setting_.scale.value_or(1 / std::sqrt(kAttentionHeadSize)),
            setting_.pre_norm,
            setting_.has_post_norm,
            setting_.inner_residual,
            setting_.outer_residual,
            pre_gain_.row(0),
            pre_bias_.row(0),
            post_gain_.row(0)};
  }

  [[nodiscard]] std::vector<ExactToken> exact_tokens() const {
    const ExactBlock block = exact_block();
    std::vector<ExactToken> tokens(setting_.all_tokens());
    for (int sequence = 0; sequence < setting_.sequences(); ++sequence) {
      const ExactKeys own_keys = keys(sequence);
      for (int at = setting_.start_of(sequence); at < setting_.start_of(sequence + 1); ++at) {
        tokens[at] = block.forward(q(at), own_keys);
      }
    }
    return tokens;
  }

 private:
  static constexpr double kUntouched = -77;

  double noise() { return normal_(random_); }

  [[nodiscard]] bool saves_pre_norm() const {
    return setting_.saves_for_backward && setting_.pre_norm;
  }
  [[nodiscard]] bool saves_post_norm() const {
    return setting_.saves_for_backward && setting_.has_post_norm;
  }

  [[nodiscard]] Heads keys_view(const GuardedHeads& keys) const {
    Heads view = keys.view();
    view.batch_stride = setting_.shares_keys ? 0 : view.batch_stride;
    return view;
  }

  template <class Index>
  void upload(const std::vector<int>& offsets) {
    const std::vector<Index> stored(offsets.begin(), offsets.end());
    if (!stored.empty()) {
      EXPECT_EQ(cudaMemcpy(offsets_.get(), stored.data(), stored.size() * sizeof(Index),
                           cudaMemcpyDefault),
                cudaSuccess);
    }
  }

  AttentionSetting setting_;
  std::mt19937& random_;
  std::normal_distribution<double> normal_;
  DeviceMemory offsets_ = poisoned((setting_.offsets.size() + 1) * sizeof(std::int64_t));
  GuardedHeads q_ = setting_.like_q(setting_.input_order);
  GuardedHeads k_ = setting_.like_k(setting_.input_order);
  GuardedHeads v_ = setting_.like_k(setting_.input_order);
  GuardedMatrix pre_gain_ = setting_.extents().per_column(setting_.dtype);
  GuardedMatrix pre_bias_ = setting_.extents().per_column(setting_.dtype);
  GuardedMatrix post_gain_ = setting_.extents().per_column(DType::kFloat32);
  GuardedHeads output_ = setting_.like_q(setting_.result_order);
  GuardedHeads normalized_ = setting_.like_q(setting_.result_order);
  GuardedMatrix pre_mean_ = setting_.extents().per_row(DType::kFloat32);
  GuardedMatrix pre_rstd_ = setting_.extents().per_row(DType::kFloat32);
  GuardedMatrix post_rstd_ = setting_.extents().per_row(DType::kFloat32);
};

}  // namespace freenorm
