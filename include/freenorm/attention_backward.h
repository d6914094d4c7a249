// The backward passes of the operations in attention.h, which has their limits and conventions.
//
// Only the gradients that are present are computed. Each is summed in fp32, and rounded once. It is
// zero in the tokens that belong to no sequence, and in the keys of a sequence with no query.
//
// If `deterministic`, every sum has a fixed order. Otherwise the long-KV kernel adds the parts of
// grad_q as they come, which is faster.
#pragma once

#include <optional>

#include "freenorm/attention.h"

namespace freenorm {

// Each has the shape and the dtype of its input.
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
  std::optional<ConstHeads> attended =
      {};  // Softmax needs the forward pass's output, and the next.
  std::optional<ConstVector> log_sums = {};
  bool deterministic = true;
};

Status plan_gdpa_backward(const GdpaBackwardArguments& arguments, Plan& plan);
Status gdpa_backward(const GdpaBackwardArguments& arguments, Workspace workspace, Stream stream);

struct FlashNormAttentionBackwardArguments {
  AttentionInputs inputs = {};
  AttentionNorms norms = {};
  ConstHeads grad_output = {};
  // What the forward pass wrote. Each norm needs its own, and only LayerNorm needs the mean.
  std::optional<ConstHeads> normalized = {};
  std::optional<ConstVector> pre_mean = {};
  std::optional<ConstVector> pre_rstd = {};
  std::optional<ConstVector> post_rstd = {};
  AttentionGradients gradients = {};
  std::optional<Vector> grad_pre_norm_weight = {};  // These are [H * D], in any dtype.
  std::optional<Vector> grad_pre_norm_bias = {};
  std::optional<Vector> grad_post_norm_weight = {};
  PlanRequest request = {};
  std::optional<ConstHeads> attended = {};  // Softmax needs this and the next.
  std::optional<ConstVector> log_sums = {};
  bool deterministic = true;
};

Status plan_flash_norm_attention_backward(const FlashNormAttentionBackwardArguments& arguments,
                                          Plan& plan);
Status flash_norm_attention_backward(const FlashNormAttentionBackwardArguments& arguments,
                                     Workspace workspace, Stream stream);

}  // namespace freenorm
