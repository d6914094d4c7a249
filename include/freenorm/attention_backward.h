// The backward passes of the operations in attention.h, whose limits and conventions apply here
// too.
//
// Only the gradients that are present are computed. Each is summed in fp32. It is
// zero in the tokens that belong to no sequence, and in the keys of a sequence with no query.
//
// If `deterministic`, every sum has a fixed order. Otherwise Hopper's long-KV kernel adds the parts
// of grad_q as they come, which is faster.
#pragma once

#include <optional>

#include "freenorm/attention.h"

namespace freenorm {

// Each gradient has the shape and the dtype of its input.
struct AttentionGradients {
  std::optional<Heads> q = {};
  std::optional<Heads> k = {};
  std::optional<Heads> v = {};
};

struct GdpaBackwardArguments {
  AttentionInputs inputs = {};
  ConstHeads grad_output = {};
  AttentionGradients gradients = {};
  PlanRequest request = {};
  // Softmax needs `attended`, which is the forward pass's output, and the forward pass's
  // `log_sums`.
  std::optional<ConstHeads> attended = {};
  std::optional<ConstVector> log_sums = {};
  bool deterministic = true;
};

Status plan_gdpa_backward(const GdpaBackwardArguments& arguments, Plan& plan,
                          Stream stream = nullptr);
Status gdpa_backward(const GdpaBackwardArguments& arguments, Workspace workspace, Stream stream);

struct FlashNormAttentionBackwardArguments {
  AttentionInputs inputs = {};
  AttentionNorms norms = {};
  ConstHeads grad_output = {};
  // What the forward pass saved. The post-norm needs `normalized` and `post_rstd`. The pre-norm
  // needs `pre_rstd` and, if it is a LayerNorm, `pre_mean`.
  std::optional<ConstHeads> normalized = {};
  std::optional<ConstVector> pre_mean = {};
  std::optional<ConstVector> pre_rstd = {};
  std::optional<ConstVector> post_rstd = {};
  AttentionGradients gradients = {};
  // The gradients of the norms' parameters are [H * D], in any dtype.
  std::optional<Vector> grad_pre_norm_weight = {};
  std::optional<Vector> grad_pre_norm_bias = {};
  std::optional<Vector> grad_post_norm_weight = {};
  PlanRequest request = {};
  // Softmax needs the forward pass's `attended` and `log_sums`.
  std::optional<ConstHeads> attended = {};
  std::optional<ConstVector> log_sums = {};
  bool deterministic = true;
};

Status plan_flash_norm_attention_backward(const FlashNormAttentionBackwardArguments& arguments,
                                          Plan& plan, Stream stream = nullptr);
Status flash_norm_attention_backward(const FlashNormAttentionBackwardArguments& arguments,
                                     Workspace workspace, Stream stream);

}  // namespace freenorm
