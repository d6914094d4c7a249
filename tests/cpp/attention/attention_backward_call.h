// The tensors of one backward pass of attention on a GPU, and the check of its results.
#pragma once

#include <random>
#include <vector>

#include "attention_call.h"
#include "exact_attention_backward.h"
#include "freenorm/attention_backward.h"

namespace freenorm {

inline constexpr Entry<GdpaBackwardArguments> kGdpaBackward{plan_gdpa_backward, gdpa_backward};
inline constexpr Entry<FlashNormAttentionBackwardArguments> kNormAttentionBackward{
    plan_flash_norm_attention_backward, flash_norm_attention_backward};

// The gradient of a parameter also needs its norm.
struct WantedGradients {
  bool q = true;
  bool k = true;
  bool v = true;
  bool pre_gain = true;
  bool pre_bias = true;
  bool post_gain = true;
  DType parameter_dtype = DType::kFloat32;
};

// A bit of `bits` stands for each gradient.
inline WantedGradients only(int bits) {
  const auto has = [&](int bit) { return (bits >> bit & 1) != 0; };
  return {has(0), has(1), has(2), has(3), has(4), has(5)};
}

// What it has saved for the pass is exact but for one rounding, unless `run_forward` is called.
class AttentionBackwardCall {
 public:
  AttentionBackwardCall(const AttentionSetting& setting, const WantedGradients& wanted,
                        std::mt19937& random)
      : forward_(setting, random), wanted_(wanted), random_(random) {
    wanted_.pre_gain &= setting.pre_norm.has_value();
    wanted_.pre_bias &= setting.pre_norm.has_value();
    wanted_.post_gain &= setting.has_post_norm;
    prepare();
  }

  // Gives the same memory as many new offsets, new tokens, and poisoned results.
  void renew(const std::vector<int>& offsets) {
    forward_.renew(offsets);
    prepare();
  }

  void run_forward() {
    kNormAttention.run_guarded(forward_.arguments());
    saved_ = forward_.exact_tokens();
  }

  void poison_results() {
    for (GuardedMatrix* result : results()) {
      result->fill([](int, int) { return NAN; });
    }
  }

  [[nodiscard]] FlashNormAttentionBackwardArguments arguments() const {
    const FlashNormAttentionArguments forward = forward_.arguments();
    PlanRequest request = forward.request;
    // The long-KV backward pass has no path but kOneTile.
    request.path =
        setting().has_long_keys && !setting().is_portable ? Path::kOneTile : request.path;
    return {.inputs = forward.inputs,
            .norms = forward.norms,
            .grad_output = grad_output_.view(),
            .normalized = forward.normalized,
            .pre_mean = setting().pre_norm == NormKind::kLayer ? forward.pre_mean : std::nullopt,
            .pre_rstd = forward.pre_rstd,
            .post_rstd = forward.post_rstd,
            .gradients = {when(wanted_.q, grad_q_.view()), when(wanted_.k, grad_k_.view()),
                          when(wanted_.v, grad_v_.view())},
            .grad_pre_norm_weight = when(wanted_.pre_gain, grad_pre_gain_.vector()),
            .grad_pre_norm_bias = when(wanted_.pre_bias, grad_pre_bias_.vector()),
            .grad_post_norm_weight = when(wanted_.post_gain, grad_post_gain_.vector()),
            .request = request,
            .attended = when(setting().softmax, forward.attended.value_or(forward.output)),
            .log_sums = forward.log_sums,
            .deterministic = setting().deterministic};
  }

  [[nodiscard]] GdpaBackwardArguments gdpa_arguments() const {
    const FlashNormAttentionBackwardArguments attention = arguments();
    return {attention.inputs,   attention.grad_output, attention.gradients,    attention.request,
            attention.attended, attention.log_sums,    attention.deterministic};
  }

  // Padding and empty sequences have no slack around their zeros.
  void check_results() {
    ExactBackward exact(forward_.exact_norm_attention(), setting().is_portable);
    std::vector<NoisyRow> grad_q(setting().all_tokens(), NoisyRow(setting().columns()));
    std::vector<ExactKeyGradients> grad_keys;
    for (int sequence = 0; sequence < setting().sequences(); ++sequence) {
      const ExactKeys keys = forward_.keys(sequence);
      ExactKeyGradients& sums = grad_keys.emplace_back(keys.k.size(), setting().key_columns());
      for (int at = setting().start_of(sequence); at < setting().start_of(sequence + 1); ++at) {
        grad_q[at] =
            exact.add_token(forward_.q(at), keys, saved_[at], grad_output_.token(at), sums);
      }
    }
    if (wanted_.q) {
      grad_q_.expect("gradients.q", [&](int token, int column) {
        return setting().is_in_nan_sequence(token) ? kAnything : grad_q[token][column].expected();
      });
    }
    const auto expect_keys = [&](const char* name, bool is_wanted, GuardedHeads& actual,
                                 std::vector<NoisyRow> ExactKeyGradients::* which) {
      if (is_wanted) {
        actual.expect(name, [&](int row, int column) {
          const std::optional<int> sequence = setting().sequence_of_key(row);
          if (!sequence) {
            return Expected{0};
          }
          const Noisy sum =
              (grad_keys[*sequence].*which)[row - setting().first_key_of(*sequence)][column];
          return sequence == setting().nan_sequence ? kAnything : sum.expected();
        });
      }
    };
    expect_keys("gradients.k", wanted_.k, grad_k_, &ExactKeyGradients::k);
    expect_keys("gradients.v", wanted_.v, grad_v_, &ExactKeyGradients::v);
    const auto expect_sums = [&](const char* name, bool is_wanted, GuardedMatrix& actual,
                                 const NoisyRow& sums) {
      if (is_wanted) {
        expect_matrix(name, actual, [&](int, int column) {
          return setting().nan_sequence ? kAnything : sums[column].expected();
        });
      }
    };
    expect_sums("grad_pre_norm_weight", wanted_.pre_gain, grad_pre_gain_, exact.grad_pre_gain);
    expect_sums("grad_pre_norm_bias", wanted_.pre_bias, grad_pre_bias_, exact.grad_pre_bias);
    expect_sums("grad_post_norm_weight", wanted_.post_gain, grad_post_gain_, exact.grad_post_gain);
  }

  // Of all the results.
  [[nodiscard]] std::vector<std::vector<std::byte>> result_bytes() {
    std::vector<std::vector<std::byte>> bytes;
    for (GuardedMatrix* result : results()) {
      result->download();
      bytes.push_back(result->bytes());
    }
    return bytes;
  }

  [[nodiscard]] AttentionCall& forward() { return forward_; }
  [[nodiscard]] const AttentionSetting& setting() const { return forward_.setting(); }

 private:
  std::vector<GuardedMatrix*> results() {
    return {&grad_q_.storage(), &grad_k_.storage(), &grad_v_.storage(),
            &grad_pre_gain_,    &grad_pre_bias_,    &grad_post_gain_};
  }

  [[nodiscard]] GuardedMatrix per_column() const {
    return setting().extents().per_column(wanted_.parameter_dtype);
  }

  void prepare() {
    saved_ = forward_.exact_tokens();
    forward_.save(saved_);
    for (ExactToken& token : saved_) {
      token.post_rstd.slack = kFp32Error * token.post_rstd.value;
      for (std::size_t i = 0; i < token.normalized.size(); ++i) {
        token.normalized[i].slack = token.attended[i].slack = 0;
      }
    }
    // It has a mean and follows the normalized output, or what the norms subtract would be too
    // small to miss.
    std::normal_distribution noise(0.3, 1.0);
    grad_output_.fill([&](int token, int column) {
      return setting().is_padding(token)
                 ? NAN
                 : noise(random_) + 0.5 * saved_[token].normalized[column].value;
    });
    poison_results();
  }

  AttentionCall forward_;
  WantedGradients wanted_;
  std::mt19937& random_;
  std::vector<ExactToken> saved_;
  GuardedHeads grad_output_ = setting().like_q(setting().input_order);
  GuardedHeads grad_q_ = setting().like_q(setting().result_order);
  GuardedHeads grad_k_ = setting().like_k(setting().result_order);
  GuardedHeads grad_v_ = setting().like_k(setting().input_order);  // Laid out unlike grad_k_.
  GuardedMatrix grad_pre_gain_ = per_column();
  GuardedMatrix grad_pre_bias_ = per_column();
  GuardedMatrix grad_post_gain_ = per_column();
};

}  // namespace freenorm
