// The tensors of one call of attention on a GPU, and the check of its results.
#pragma once

#include <cmath>
#include <numbers>
#include <optional>
#include <random>
#include <vector>

#include "../support/when.h"
#include "attention_setting.h"
#include "device_offsets.h"
#include "exact_attention.h"
#include "guarded_heads.h"

namespace freenorm {

inline constexpr Entry<GdpaArguments> kGdpa{plan_gdpa, gdpa};
inline constexpr Entry<FlashNormAttentionArguments> kNormAttention{plan_flash_norm_attention,
                                                                   flash_norm_attention};

class AttentionCall {
 public:
  AttentionCall(const AttentionSetting& setting, std::mt19937& random)
      : setting_(setting), random_(random) {
    // Scores then have a deviation of about 1, and the attention is as large as its residual.
    const double v_deviation = setting.softmax ? 3 : 1.5 / std::sqrt(setting.keys);
    k_.fill([&](int key, int) { return setting.sequence_of_key(key) ? noise() : NAN; });
    v_.fill(
        [&](int key, int) { return setting.sequence_of_key(key) ? v_deviation * noise() : NAN; });
    const auto fill = [&](GuardedMatrix& parameter, bool is_used, double neutral) {
      const double deviation = is_used ? 0.3 : 0;
      parameter.fill([&](int, int) { return neutral + deviation * noise(); });
    };
    fill(pre_gain_, setting.pre_norm && setting.has_pre_gain, setting.centers_pre_gain ? 0 : 1);
    fill(pre_bias_, setting.pre_norm && setting.has_pre_bias, 0);
    fill(post_gain_, setting.has_post_norm && setting.has_post_gain,
         setting.centers_post_gain ? 0 : 1);
    renew(setting.offsets);
  }

  // Gives the same memory as many new offsets, a new q, and poisoned results.
  void renew(const std::vector<int>& offsets) {
    setting_.offsets = offsets;
    offsets_.assign(offsets);
    // Heads and tokens differ in their moments, so that none can stand in for another. Padding is
    // NaN, which the last tile of a sequence reads and must keep to itself.
    q_.fill([&](int token, int column) {
      const int head = column / setting_.head_size;
      const double value = (0.6 + 0.1 * (token % 7)) * noise() + 0.3 * (head % 3);
      const bool is_nan = setting_.is_padding(token) || setting_.is_in_nan_sequence(token);
      return is_nan ? NAN : setting_.q_mean + value;
    });
    renew_results();
  }

  void renew_results() {
    const auto poison = [&](int token) { return setting_.is_padding(token) ? kUntouched : NAN; };
    output_.fill([](int, int) { return NAN; });
    for (GuardedHeads* saved : {&normalized_, &attended_}) {
      saved->fill([&](int token, int) { return poison(token); });
    }
    for (GuardedMatrix* statistic : {&pre_mean_, &pre_rstd_, &post_rstd_, &lse_}) {
      statistic->fill([&](int, int at) { return poison(at % setting_.all_tokens()); });
    }
  }

  [[nodiscard]] FlashNormAttentionArguments arguments() const {
    const auto affine = [](bool is_present, const GuardedMatrix& parameter) {
      return when(is_present, ConstVector(parameter.vector()));
    };
    const Norm pre_norm{
        setting_.pre_norm.value_or(NormKind::kRms), affine(setting_.has_pre_gain, pre_gain_),
        affine(setting_.has_pre_bias, pre_bias_), setting_.pre_eps, setting_.centers_pre_gain};
    const Norm post_norm{NormKind::kRms, affine(setting_.has_post_gain, post_gain_), std::nullopt,
                         setting_.post_eps, setting_.centers_post_gain};
    return {
        .inputs = inputs(),
        .norms = {when(setting_.pre_norm.has_value(), pre_norm),
                  when(setting_.has_post_norm, post_norm), setting_.inner_residual,
                  setting_.outer_residual},
        .output = output_.view(),
        .normalized = when(saves_post_norm(), normalized_.view()),
        .pre_mean = when(saves_pre_norm(), pre_mean_.vector()),
        .pre_rstd = when(saves_pre_norm(), pre_rstd_.vector()),
        .post_rstd = when(saves_post_norm(), post_rstd_.vector()),
        .request = {.path = setting_.is_portable ? Path::kPortable : setting_.path,
                    .tile_rows = setting_.has_long_keys ? 128 : 0,
                    .sm_count = setting_.sm_count.value_or(setting_.peer_groups * setting_.heads)},
        .attended = when(saves_attended(), attended_.view()),
        .log_sums = when(saves_lse(), lse_.vector())};
  }

  [[nodiscard]] GdpaArguments gdpa_arguments() const {
    const FlashNormAttentionArguments attention = arguments();
    return {attention.inputs, attention.output, attention.request, attention.log_sums};
  }

  void check_results() {
    const std::vector<ExactToken> exact = exact_tokens();
    output_.expect("output", [&](int token, int column) {
      return setting_.is_padding(token) ? Expected{0} : exact[token].output[column];
    });
    // Streaming norms go through all rows, and know nothing of sequences.
    const Expected in_padding = setting_.has_norms_apart() ? kAnything : Expected{kUntouched};
    const auto expect_statistic = [&](const char* name, GuardedMatrix& actual, auto expected_of) {
      expect_matrix(name, actual, [&](int, int token) {
        return setting_.is_padding(token) ? in_padding : expected_of(exact[token]);
      });
    };
    const auto expect_rows = [&](const char* name, GuardedHeads& actual, TokenRow which) {
      actual.expect(name, [&](int token, int column) {
        return setting_.is_padding(token) ? in_padding : (exact[token].*which)[column];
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
      expect_rows("normalized", normalized_, &ExactToken::normalized);
    }
    if (saves_attended()) {
      expect_rows("attended", attended_, &ExactToken::attended);
    }
    if (saves_lse()) {
      expect_matrix("log_sums", lse_, [&](int, int at) {
        const Expected expected = lse_at(exact, at).value_or(Expected{kUntouched});
        return std::isinf(expected.value) ? kAnything : expected;  // The query sees no key.
      });
    }
  }

  // In place of a forward pass. `exact` is empty for padding, where NaNs are left.
  void save(const std::vector<ExactToken>& exact) {
    const auto fill_rows = [&](GuardedHeads& saved, TokenRow which) {
      saved.fill([&](int token, int column) {
        return setting_.is_padding(token) ? NAN : (exact[token].*which)[column].value;
      });
    };
    fill_rows(normalized_, &ExactToken::normalized);
    fill_rows(saves_attended() ? attended_ : output_, &ExactToken::attended);
    lse_.fill([&](int, int at) { return lse_at(exact, at).value_or(Expected{NAN}).value; });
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
  [[nodiscard]] Row q(int token) const {
    return q_.token(setting_.shares_queries ? token % setting_.tokens : token);
  }

  [[nodiscard]] ExactKeys keys(int sequence) const {
    const int owner = setting_.shares_keys ? 0 : sequence;
    const int begin = setting_.first_key_of(owner);
    const int end = setting_.first_key_of(owner + 1);
    return {k_.tokens(begin, end), v_.tokens(begin, end), setting_.window};
  }

  [[nodiscard]] ExactNormAttention exact_norm_attention() const {
    const auto gain = [](const GuardedMatrix& weight, bool is_centered) {
      return standardized(weight.row(0), is_centered ? -1 : 0, 1);
    };
    return {setting_.dtype,
            setting_.activation,
            setting_.scale.value_or(1 / std::sqrt(setting_.head_size)),
            setting_.pre_norm,
            setting_.has_post_norm,
            setting_.inner_residual,
            setting_.outer_residual,
            gain(pre_gain_, setting_.centers_pre_gain),
            pre_bias_.row(0),
            gain(post_gain_, setting_.centers_post_gain),
            setting_.head_size,
            setting_.group,
            setting_.softmax,
            setting_.pre_eps,
            setting_.post_eps,
            setting_.has_norms_apart()};
  }

  [[nodiscard]] std::vector<ExactToken> exact_tokens() const {
    const ExactNormAttention attention = exact_norm_attention();
    std::vector<ExactToken> tokens(setting_.all_tokens());
    for (int sequence = 0; sequence < setting_.sequences(); ++sequence) {
      const ExactKeys own_keys = keys(sequence);
      const int end = setting_.start_of(sequence + 1);
      for (int at = setting_.start_of(sequence); at < end; ++at) {
        tokens[at] = attention.forward(q(at), own_keys, end - 1 - at);
      }
    }
    return tokens;
  }

 private:
  using TokenRow = std::vector<Expected> ExactToken::*;

  static constexpr double kUntouched = -77;

  double noise() { return normal_(random_); }

  [[nodiscard]] bool saves_pre_norm() const {
    return setting_.saves_for_backward && setting_.pre_norm;
  }
  [[nodiscard]] bool saves_post_norm() const {
    return setting_.saves_for_backward && setting_.has_post_norm;
  }
  [[nodiscard]] bool saves_lse() const { return setting_.saves_for_backward && setting_.softmax; }
  // With nothing around the attention, the output serves.
  [[nodiscard]] bool saves_attended() const { return saves_lse() && !setting_.is_alone(); }

  [[nodiscard]] AttentionInputs inputs() const {
    const auto view_of = [](const GuardedHeads& tensor, bool is_shared) {
      Heads view = tensor.view();
      view.batch_stride = is_shared ? 0 : view.batch_stride;
      return view;
    };
    return {.q = view_of(q_, setting_.shares_queries),
            .k = view_of(k_, setting_.shares_keys),
            .v = view_of(v_, setting_.shares_keys),
            .q_offsets = offsets_.view(),
            .activation = setting_.softmax ? Activation::kNone : setting_.activation,
            .scale = setting_.scale,
            .k_offsets = key_offsets_.view(),
            .window = setting_.window,
            .softmax = setting_.softmax};
  }

  // An element of `log_sums`, or nothing for padding.
  [[nodiscard]] std::optional<Expected> lse_at(const std::vector<ExactToken>& exact, int at) const {
    const int token = at % setting_.all_tokens();
    if (setting_.is_padding(token)) {
      return std::nullopt;
    }
    const auto [value, slack] = exact[token].lse[at / setting_.all_tokens()];
    return Expected{value * std::numbers::log2e, slack * std::numbers::log2e};
  }

  AttentionSetting setting_;
  std::mt19937& random_;
  std::normal_distribution<double> normal_;
  DeviceOffsets offsets_{setting_.offsets, setting_.index_type};
  DeviceOffsets key_offsets_{setting_.key_offsets, setting_.index_type};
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
  GuardedHeads attended_ = setting_.like_q(setting_.result_order);
  GuardedMatrix lse_{1, setting_.all_tokens() * setting_.heads, 8, DType::kFloat32};
};

}  // namespace freenorm
