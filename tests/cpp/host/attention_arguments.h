// Valid arguments of flash_norm_attention and of its backward pass, with every operand present.
#pragma once

#include "../support/backward_after.h"
#include "../support/when.h"
#include "freenorm/attention_backward.h"
#include "imagined_operands.h"

namespace freenorm::detail {

struct AttentionExtents {
  std::int64_t sequences = 3;
  std::int64_t tokens = 50;  // Of each dense sequence, or of all varlen ones.
  std::int64_t heads = 2;
  std::int64_t keys = 20;  // Of each dense sequence, or of all varlen ones.
  std::int64_t head_size = 128;
  bool is_varlen = false;
  std::int64_t group = 1;  // The heads of q that share one of k.
  bool has_packed_keys = false;
  bool softmax = false;
  DType dtype = DType::kBFloat16;

  [[nodiscard]] Heads like_q() const {
    return {memory.data(), dtype, is_varlen ? 1 : sequences, tokens, heads, head_size};
  }
  [[nodiscard]] Heads like_k() const {
    return {memory.data(), dtype, has_packed_keys ? 1 : sequences, keys, heads / group, head_size};
  }
};

inline FlashNormAttentionArguments attention_arguments(const AttentionExtents& extents) {
  const Heads q = extents.like_q();
  const Heads k = extents.like_k();
  const Offsets offsets{memory.data(), IndexType::kInt32, extents.sequences + 1};
  const Vector parameter = vector(q.heads * q.head_size, extents.dtype);
  const Vector statistic = vector(q.batch * q.tokens, DType::kFloat32);
  const Vector log_sums = vector(statistic.size * q.heads, DType::kFloat32);
  return {.inputs = {.q = q,
                     .k = k,
                     .v = k,
                     .q_offsets = when(extents.is_varlen, offsets),
                     .activation = extents.softmax ? Activation::kNone : Activation::kGeluTanh,
                     .k_offsets = when(extents.has_packed_keys, offsets),
                     .softmax = extents.softmax},
          .norms = {Norm{NormKind::kLayer, parameter, parameter}, Norm{NormKind::kRms, parameter}},
          .output = q,
          .normalized = q,
          .pre_mean = statistic,
          .pre_rstd = statistic,
          .post_rstd = statistic,
          .attended = when(extents.softmax, q),
          .log_sums = when(extents.softmax, log_sums)};
}

inline FlashNormAttentionBackwardArguments attention_backward_arguments(
    const AttentionExtents& extents) {
  const FlashNormAttentionArguments forward = attention_arguments(extents);
  const Heads k = extents.like_k();
  const std::int64_t columns = extents.heads * extents.head_size;
  FlashNormAttentionBackwardArguments backward = backward_after(forward);
  backward.gradients = {forward.output, k, k};
  backward.grad_pre_norm_weight = vector(columns, extents.dtype);
  backward.grad_pre_norm_bias = vector(columns, DType::kFloat16);
  backward.grad_post_norm_weight = vector(columns, DType::kFloat32);
  return backward;
}

// A bit of `wanted` stands for each gradient.
inline void keep_gradients(FlashNormAttentionBackwardArguments& arguments, int wanted) {
  const auto keep = [&](int bit, auto& gradient) {
    if ((wanted >> bit & 1) == 0) {
      gradient.reset();
    }
  };
  keep(0, arguments.gradients.q);
  keep(1, arguments.gradients.k);
  keep(2, arguments.gradients.v);
  keep(3, arguments.grad_pre_norm_weight);
  keep(4, arguments.grad_pre_norm_bias);
  keep(5, arguments.grad_post_norm_weight);
}

inline void remove_pre_norm(FlashNormAttentionBackwardArguments& arguments) {
  arguments.norms.pre_norm.reset();
  arguments.pre_mean = arguments.pre_rstd = std::nullopt;
  arguments.grad_pre_norm_weight = arguments.grad_pre_norm_bias = std::nullopt;
}

inline void remove_post_norm(FlashNormAttentionBackwardArguments& arguments) {
  arguments.norms.post_norm.reset();
  arguments.normalized.reset();
  arguments.post_rstd.reset();
  arguments.grad_post_norm_weight.reset();
}

template <class... Views>
void forget_data_of(std::optional<Views>&... views) {
  ((views ? views->data = nullptr : nullptr), ...);
}

inline void forget_data(AttentionInputs& inputs) {
  inputs.q.data = inputs.k.data = inputs.v.data = nullptr;
  forget_data_of(inputs.q_offsets, inputs.k_offsets);
}

// As a caller may plan before it has allocated anything.
inline void forget_data(FlashNormAttentionArguments& arguments) {
  forget_data(arguments.inputs);
  arguments.output.data = nullptr;
  forget_data_of(arguments.normalized, arguments.attended, arguments.log_sums);
}

inline void forget_data(FlashNormAttentionBackwardArguments& arguments) {
  forget_data(arguments.inputs);
  arguments.grad_output.data = nullptr;
  forget_data_of(arguments.normalized, arguments.pre_mean, arguments.pre_rstd, arguments.post_rstd,
                 arguments.gradients.q, arguments.gradients.k, arguments.gradients.v,
                 arguments.attended, arguments.log_sums);
}

}  // namespace freenorm::detail
