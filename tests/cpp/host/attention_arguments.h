// Valid arguments of the attention block and of its backward pass, with every operand present.
#pragma once

#include "freenorm/attention_backward.h"
#include "imagined_operands.h"

namespace freenorm::detail {

struct AttentionExtents {
  std::int64_t sequences = 3;
  std::int64_t tokens = 50;  // Of each dense sequence, or of all packed ones.
  std::int64_t heads = 2;
  std::int64_t keys = 20;
  std::int64_t head_size = 128;
  bool is_packed = false;
};

inline FlashNormAttentionArguments attention_arguments(const AttentionExtents& extents) {
  const auto& [sequences, tokens, heads, keys, head_size, is_packed] = extents;
  const Heads q{memory.data(), DType::kBFloat16, is_packed ? 1 : sequences, tokens,
                heads,         head_size};
  const Heads k{memory.data(), DType::kBFloat16, sequences, keys, heads, head_size};
  const Offsets offsets{memory.data(), IndexType::kInt32, sequences + 1};
  const Vector parameter = vector(heads * head_size);
  const Vector statistic = vector(q.batch * tokens, DType::kFloat32);
  return {.inputs = {q, k, k, is_packed ? std::optional(offsets) : std::nullopt},
          .norms = {Norm{NormKind::kLayer, parameter, parameter}, Norm{NormKind::kRms, parameter}},
          .output = q,
          .normalized = q,
          .pre_mean = statistic,
          .pre_rstd = statistic,
          .post_rstd = statistic};
}

inline FlashNormAttentionBackwardArguments attention_backward_arguments(
    const AttentionExtents& extents) {
  const FlashNormAttentionArguments forward = attention_arguments(extents);
  const Heads k{memory.data(), DType::kBFloat16, extents.sequences,
                extents.keys,  extents.heads,    extents.head_size};
  const std::int64_t columns = extents.heads * extents.head_size;
  return {.inputs = forward.inputs,
          .norms = forward.norms,
          .grad_output = forward.output,
          .normalized = forward.normalized,
          .pre_mean = forward.pre_mean,
          .pre_rstd = forward.pre_rstd,
          .post_rstd = forward.post_rstd,
          .gradients = {forward.output, k, k},
          .grad_pre_norm_weight = vector(columns),
          .grad_pre_norm_bias = vector(columns, DType::kFloat16),
          .grad_post_norm_weight = vector(columns, DType::kFloat32)};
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
  forget_data_of(inputs.q_offsets);
}

// As a caller may plan before it has allocated anything.
inline void forget_data(FlashNormAttentionArguments& arguments) {
  forget_data(arguments.inputs);
  arguments.output.data = nullptr;
  forget_data_of(arguments.normalized);
}

inline void forget_data(FlashNormAttentionBackwardArguments& arguments) {
  forget_data(arguments.inputs);
  arguments.grad_output.data = nullptr;
  forget_data_of(arguments.normalized, arguments.pre_mean, arguments.pre_rstd, arguments.post_rstd,
                 arguments.gradients.q, arguments.gradients.k, arguments.gradients.v);
}

}  // namespace freenorm::detail
