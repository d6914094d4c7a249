// The gradients of attention with its norms, in fp64, and how far a kernel's roundings may take
// them.
#pragma once

#include <cmath>
#include <vector>

#include "exact_attention.h"

namespace freenorm {

// An Expected whose errors are independent of each other's, and so add in quadrature.
struct Noisy {
  double value = 0;
  double squared_slack = 0;

  static Noisy of(Expected x) { return {x.value, x.slack * x.slack}; }

  [[nodiscard]] Expected expected() const {
    return {value, std::sqrt(squared_slack) + kFp32Error * std::abs(value)};
  }

  void operator+=(Noisy term) { *this = *this + term; }

  friend Noisy operator+(Noisy a, Noisy b) {
    return {a.value + b.value, a.squared_slack + b.squared_slack};
  }
  friend Noisy operator-(Noisy a, Noisy b) { return a + b * -1.0; }
  friend Noisy operator*(Noisy a, double b) { return {a.value * b, a.squared_slack * b * b}; }
  friend Noisy operator*(Noisy a, Noisy b) {
    return {a.value * b.value, a.squared_slack * (b.value * b.value + b.squared_slack) +
                                   b.squared_slack * a.value * a.value};
  }
};

using NoisyRow = std::vector<Noisy>;

// Of one sequence, and laid out like ExactKeys.
struct ExactKeyGradients {
  std::vector<NoisyRow> k;
  std::vector<NoisyRow> v;

  ExactKeyGradients(std::size_t keys, std::size_t columns) : k(keys, NoisyRow(columns)), v(k) {}
};

// Sums the parameters' gradients over the tokens that it is given.
class ExactBackward {
 public:
  explicit ExactBackward(const ExactNormAttention& attention, bool rounds_grad_n = false)
      : grad_pre_gain(attention.pre_gain.size()),
        grad_pre_bias(grad_pre_gain),
        grad_post_gain(grad_pre_gain),
        attention_(attention),
        rounds_grad_n_(rounds_grad_n) {}

  // Returns the gradient of q. The slacks in `saved` are those of the forward pass that wrote it.
  NoisyRow add_token(const Row& q, const ExactKeys& keys, const ExactToken& saved,
                     const Row& grad_output, ExactKeyGradients& grad_keys) {
    NoisyRow grad_z;
    for (const double value : grad_output) {
      grad_z.push_back({value});
    }
    if (attention_.has_post_norm) {
      through_post_norm(grad_z, saved);
    }
    NoisyRow gradient = attention_.inner_residual ? grad_z : NoisyRow(q.size());
    for (int head = 0; head < attention_.heads(); ++head) {
      add_attention(gradient, grad_keys, grad_z, saved, keys, head);
    }
    for (Noisy& each : gradient) {
      each = rounds_grad_n_ ? rounded(each) : each;
    }
    if (attention_.pre_norm) {
      through_pre_norm(gradient, q, saved, *attention_.pre_norm);
    }
    for (std::size_t i = 0; attention_.outer_residual && i < q.size(); ++i) {
      gradient[i] += {grad_output[i]};
    }
    return gradient;
  }

  NoisyRow grad_pre_gain;
  NoisyRow grad_pre_bias;
  NoisyRow grad_post_gain;

 private:
  // To 16 bits, of which fp16 has subnormals.
  [[nodiscard]] Noisy rounded(Noisy x) const {
    return x + Noisy::of({0, attention_.spread() * std::abs(x.value) + 0x1p-24});
  }

  // By the raw score.
  [[nodiscard]] Noisy slope(Expected score) const {
    constexpr double kStep = 1e-6;
    const auto exact = definition_of(attention_.activation).exact;
    auto [value, slack] = mapped(
        score, [&](double x) { return (exact(x + kStep) - exact(x - kStep)) / (2 * kStep); });
    // The hardware's tanh is good to 2^-11, and GELU's slope multiplies it by less than this cubic.
    const double x = std::abs(score.value);
    slack += 0x1p-11 * (1 + x + x * x * x / 8);
    return Noisy::of({value, slack}) * attention_.scale;
  }

  // Turns the gradient of a norm's output into that of its input, and adds to that of its gain.
  static void through_norm(NoisyRow& gradient, NoisyRow& grad_gain, const Row& gain,
                           const NoisyRow& normalized, Noisy rstd, NormKind kind) {
    const double share = 1 / static_cast<double>(gradient.size());
    Noisy center;
    Noisy projection;
    for (std::size_t i = 0; i < gradient.size(); ++i) {
      grad_gain[i] += gradient[i] * normalized[i];
      gradient[i] = gradient[i] * gain[i];
      center += gradient[i] * (kind == NormKind::kLayer ? share : 0);
      projection += gradient[i] * normalized[i] * share;
    }
    for (std::size_t i = 0; i < gradient.size(); ++i) {
      gradient[i] = (gradient[i] - center - normalized[i] * projection) * rstd;
    }
  }

  void through_post_norm(NoisyRow& gradient, const ExactToken& saved) {
    NoisyRow normalized;
    for (const Expected each : saved.normalized) {
      normalized.push_back(rounded(Noisy::of(each)));
    }
    through_norm(gradient, grad_post_gain, attention_.post_gain, normalized,
                 Noisy::of(saved.post_rstd), NormKind::kRms);
    for (Noisy& each : gradient) {
      each = rounded(each);
    }
  }

  void through_pre_norm(NoisyRow& gradient, const Row& q, const ExactToken& saved, NormKind kind) {
    const double slack =
        kFp32Error + 4 * rounding_of(DType::kFloat32) * std::abs(saved.pre_mean) * saved.pre_rstd;
    NoisyRow normalized;
    for (std::size_t i = 0; i < q.size(); ++i) {
      normalized.push_back(Noisy::of({(q[i] - saved.pre_mean) * saved.pre_rstd, slack}));
      grad_pre_bias[i] += gradient[i];
    }
    through_norm(gradient, grad_pre_gain, attention_.pre_gain, normalized, {saved.pre_rstd}, kind);
  }

  void add_attention(NoisyRow& grad_n, ExactKeyGradients& grad_keys, const NoisyRow& grad_z,
                     const ExactToken& saved, const ExactKeys& keys, int head) const {
    const int of_q = attention_.query_column(head);
    const int of_k = attention_.key_column(head);
    NoisyRow operand;
    // Softmax's dot product, as the kernel finds it from the stored attention.
    Noisy mean_grad_prob;
    for (int i = of_q; i < of_q + attention_.head_size; ++i) {
      operand.push_back(attention_.pre_norm ? rounded({saved.n[i]}) : Noisy{saved.n[i]});
      mean_grad_prob += grad_z[i] * rounded(Noisy::of(saved.attended[i]));
    }
    for (const int key : saved.seen_keys) {
      const Expected score = attention_.scaled_score(saved.n, keys.k[key], head);
      const Noisy prob = Noisy::of(attention_.prob(score, saved.lse[head]));
      Noisy grad_prob;
      for (int i = 0; i < attention_.head_size; ++i) {
        grad_prob += grad_z[of_q + i] * keys.v[key][of_k + i];
      }
      const Noisy grad_score =
          rounded(attention_.softmax ? (grad_prob - mean_grad_prob) * prob * attention_.scale
                                     : grad_prob * slope(score));
      for (int i = 0; i < attention_.head_size; ++i) {
        grad_keys.v[key][of_k + i] += prob * grad_z[of_q + i];
        grad_keys.k[key][of_k + i] += grad_score * operand[i];
        grad_n[of_q + i] += grad_score * keys.k[key][of_k + i];
      }
    }
  }

  ExactNormAttention attention_;
  bool rounds_grad_n_;
};

}  // namespace freenorm
