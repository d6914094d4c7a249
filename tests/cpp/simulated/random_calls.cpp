// Braced initializers draw in order, so every compiler makes the same calls.
#include "random_calls.h"

#include <algorithm>
#include <vector>

#include "../support/backward_after.h"
#include "../support/when.h"
#include "host/activation_backward/operation.h"
#include "host/attention/wide_stream.h"
#include "host/linear_norm/operation.h"
#include "host/norm_linear/operation.h"
#include "host/normalize/operation.h"
#include "host/product/operation.h"

namespace freenorm::detail {
namespace {

constexpr DType kFloat = DType::kFloat32;

}  // namespace

Matrix RandomCaller::matrix(std::int64_t rows, std::int64_t columns, DType dtype) {
  const std::int64_t stride =
      std::min(columns + (one_in(4) ? 8 : 0), std::max(columns, kMaxExtent));
  const int misalignment = one_in(4) && may_misalign_ ? size_of(dtype) : 0;
  const std::int64_t elements = rows > 0 ? (rows - 1) * stride + columns : 0;
  return {gpu_.allocate(elements * size_of(dtype), misalignment), dtype, rows, columns, stride};
}

Matrix RandomCaller::weight(std::int64_t rows, std::int64_t columns) {
  return transposes_weights_ ? matrix(columns, rows, dtype_).transposed()
                             : matrix(rows, columns, dtype_);
}

Vector RandomCaller::vector(std::int64_t size, DType dtype) {
  return {matrix(1, size, dtype).data, dtype, size};
}

Norm RandomCaller::norm(std::int64_t width) {
  return {.kind = one_in(2) ? NormKind::kLayer : NormKind::kRms,
          .weight = maybe(vector(width, half_or_fp32())),
          .bias = maybe(vector(width, half_or_fp32()))};
}

template <class Arguments>
Outcome RandomCaller::run(Status (*plan)(const Arguments&, Plan&, Stream),
                          Status (*enqueue)(const Arguments&, Workspace, Stream),
                          const Arguments& arguments) {
  const Site site = gpu_.site;
  Plan chosen;
  const auto workspace = [&]() -> Workspace {
    const std::size_t bytes = chosen.workspace_bytes;
    return {gpu_.allocate(static_cast<std::int64_t>(bytes)), bytes};
  };
  // The public functions spare no SMs, so this goes the way of a call from PyTorch.
  if (site.spare_sms > 0) {
    const Status status = status_of([&] {
      const auto prepared = prepare(arguments, Purpose::kRun, site);
      chosen = prepared.plan;
      launch(arguments, prepared, workspace(), site);
    });
    return {status, chosen};
  }
  const Status planned = plan(arguments, chosen, site.stream);
  const Status launched = enqueue(arguments, workspace(), site.stream);
  return {planned.ok() ? launched : planned, chosen};
}

Outcome RandomCaller::linear_norm(Extents extents) {
  const auto [m, k, n] = extents;
  const DType stream = half_or_fp32();
  const auto post_residual = maybe(matrix(m, n, half_or_fp32()));
  const bool is_block = one_in(3);
  const auto for_block = [&](const auto& operand) { return when(is_block && one_in(2), operand); };
  return run(plan_linear_norm, freenorm::linear_norm,
             {.x = matrix(m, k, dtype_),
              .weight = weight(n, k),
              .bias = maybe(vector(n, half_or_fp32())),
              .norm = norm(n),
              .residual = maybe(matrix(m, n, stream)),
              .post_residual = post_residual,
              .output = matrix(m, n, post_residual ? half_or_fp32() : dtype_),
              .sum = maybe(matrix(m, n, stream)),
              .normalized = maybe(matrix(m, n, dtype_)),
              .rstd = maybe(vector(m, kFloat)),
              .branch = {.norm = for_block(norm(n)),
                         .scale = for_block(matrix(one_in(2) ? 1 : m, n, half_or_fp32()))},
              .branch_saves = {.rows = for_block(matrix(m, n, dtype_))},
              .output_copy = for_block(matrix(m, n, kFloat))});
}

Outcome RandomCaller::norm_linear(Extents extents) {
  const auto [m, k, n] = extents;
  const bool is_gated = one_in(3);
  const bool saves = one_in(2);
  const bool is_folded = one_in(4);
  std::vector<Linear> linears(is_gated ? 2 : 1 + random_() % 3);
  for (Linear& linear : linears) {
    linear = {.weight = weight(n, k),
              .bias = is_folded ? std::nullopt : maybe(vector(n, half_or_fp32())),
              .output = is_gated && &linear != &linears.front() ? Matrix{} : matrix(m, n, dtype_),
              .terms = when(is_folded, matrix(kFoldedTerms, n, kFloat)),
              .preactivation = when(saves, matrix(m, n, dtype_))};
  }
  return run(plan_norm_linear, freenorm::norm_linear,
             {.x = matrix(m, k, half_or_fp32()),
              .norm = is_folded ? Norm{.kind = norm(k).kind} : norm(k),
              .linears = linears,
              .activation = saves || one_in(2) ? Activation::kSilu : Activation::kNone,
              .is_gated = is_gated});
}

Outcome RandomCaller::linear(Extents extents) {
  const auto [m, k, n] = extents;
  const auto residual = maybe(matrix(m, n, half_or_fp32()));
  const Linear down{.weight = weight(n, k),
                    .bias = maybe(vector(n, half_or_fp32())),
                    .output = matrix(m, n, residual ? half_or_fp32() : dtype_)};
  return run(
      plan_norm_linear, freenorm::norm_linear,
      {.x = matrix(m, k, dtype_), .linears = {&down, 1}, .skips_norm = true, .residual = residual});
}

Outcome RandomCaller::product(Extents extents) {
  const auto [m, k, n] = extents;
  return run(plan_product, freenorm::product,
             {one_in(2) ? matrix(m, k, dtype_) : matrix(k, m, dtype_).transposed(), weight(k, n),
              matrix(m, n, half_or_fp32())});
}

Outcome RandomCaller::linear_norm_backward(Extents extents) {
  const auto [m, k, n] = extents;
  const DType result = half_or_fp32();
  std::vector<LinearGradient> linears(1 + random_() % 3);
  for (LinearGradient& linear : linears) {
    linear = {matrix(m, k, dtype_), weight(k, n)};
  }
  return run(plan_linear_norm_backward, freenorm::linear_norm_backward,
             {.linears = linears,
              .normalized = matrix(m, n, dtype_),
              .rstd = vector(m, kFloat),
              .norm = norm(n),
              .grad_sum = maybe(matrix(m, n, result)),
              .grad_input = matrix(m, n, result),
              .corrects_rounding = one_in(2)});
}

Projection RandomCaller::projection(Extents extents) {
  return {matrix(extents.m, extents.n, dtype_), matrix(extents.m, extents.n, dtype_),
          maybe(vector(extents.n, kFloat))};
}

Outcome RandomCaller::linear_activation_backward(Extents extents) {
  return run(plan_linear_activation_backward, freenorm::linear_activation_backward,
             {.down = {matrix(extents.m, extents.k, dtype_), weight(extents.k, extents.n)},
              .activation = Activation::kGelu,
              .up = projection(extents),
              .gate = maybe(projection(extents))});
}

Outcome RandomCaller::activation_backward(Extents extents) {
  const auto [m, k, n] = extents;
  ActivationBackwardArguments arguments{.grad_output = matrix(m, n, dtype_),
                                        .activation = Activation::kRelu,
                                        .up = projection(extents),
                                        .gate = maybe(projection(extents))};
  if (!arguments.gate && one_in(2)) {
    arguments.up.preactivation = {};
    arguments.is_cut = Mask{static_cast<const bool*>(gpu_.allocate(m * n)), m, n};
  }
  return run(plan_activation_backward, freenorm::activation_backward, arguments);
}

Outcome RandomCaller::normalize(Extents extents) {
  const auto rows = [&] { return matrix(extents.m, extents.n, half_or_fp32()); };
  return {freenorm::normalize(
      {.x = rows(), .norm = norm(extents.n), .residual = maybe(rows()), .output = rows()},
      gpu_.site.stream)};
}

Outcome RandomCaller::normalize_backward(Extents extents) {
  const auto rows = [&] { return matrix(extents.m, extents.n, half_or_fp32()); };
  return run(plan_normalize_backward, freenorm::normalize_backward,
             {.grad_output = rows(),
              .x = rows(),
              .is_normalized = true,
              .rstd = vector(extents.m, kFloat),
              .norm = norm(extents.n),
              .grad_sum = maybe(rows()),
              .grad_input = rows(),
              .grad_norm_weight = maybe(vector(extents.n, half_or_fp32())),
              .grad_bias = maybe(vector(extents.n, kFloat))});
}

Outcome RandomCaller::fold_backward(Extents extents) {
  const auto [m, k, n] = extents;
  return run(plan_fold_backward, freenorm::fold_backward,
             {.norm = norm(n),
              .weight = matrix(m, n, dtype_),
              .grad_folded = matrix(m, n, kFloat),
              .grad_bias = vector(m, kFloat),
              .grad_weight = matrix(m, n, dtype_),
              .grad_norm_weight = maybe(vector(n, half_or_fp32())),
              .grad_norm_bias = maybe(vector(n, kFloat))});
}

Heads RandomCaller::heads_like(const ConstHeads& shape) {
  const std::int64_t elements = shape.batch * shape.tokens * shape.heads * shape.head_size;
  return {
      gpu_.allocate(2 * elements), dtype_, shape.batch, shape.tokens, shape.heads, shape.head_size};
}

FlashNormAttentionArguments RandomCaller::attention_arguments(Extents extents) {
  const std::int64_t sequences =
      std::max<std::int64_t>(std::min({extents.m, extents.k, extents.n}), 1);
  const std::int64_t heads = 2 + 2 * static_cast<std::int64_t>(random_() % 4);
  const std::int64_t size = one_in(4) ? 64 : 128;
  const auto offsets = [&] {
    return Offsets{gpu_.allocate(4 * (sequences + 1)), IndexType::kInt32, sequences + 1};
  };
  const auto tokens = [&](std::int64_t all, std::int64_t head_count, bool is_varlen) {
    const std::int64_t batch = is_varlen ? 1 : sequences;
    return heads_like({nullptr, dtype_, batch, all / batch, head_count, size});
  };
  const auto q_offsets = maybe(offsets());
  const auto k_offsets = when(one_in(4), offsets());
  const bool softmax = one_in(4);
  const Heads q = tokens(extents.m, heads, q_offsets.has_value());
  const Heads k = tokens(extents.n, one_in(4) ? heads / 2 : heads, k_offsets.has_value());
  const std::int64_t rows = q.batch * q.tokens;
  const auto pre_norm = maybe(norm(heads * size));
  const auto post_norm = maybe(Norm{.weight = maybe(vector(heads * size, dtype_))});
  return {.inputs = {.q = q,
                     .k = k,
                     .v = heads_like(k),
                     .q_offsets = q_offsets,
                     .activation = softmax ? Activation::kNone : Activation::kGeluTanh,
                     .k_offsets = k_offsets,
                     .window = one_in(4) ? kCausal : Window{},
                     .softmax = softmax},
          .norms = {pre_norm, post_norm, one_in(2), one_in(2)},
          .output = heads_like(q),
          .normalized = when(post_norm.has_value(), heads_like(q)),
          .pre_mean = when(pre_norm.has_value(), vector(rows, kFloat)),
          .pre_rstd = when(pre_norm.has_value(), vector(rows, kFloat)),
          .post_rstd = when(post_norm.has_value(), vector(rows, kFloat)),
          .attended = when(softmax, heads_like(q)),
          .log_sums = when(softmax, vector(rows * heads, kFloat))};
}

Outcome RandomCaller::attention(Extents extents) {
  return run(plan_flash_norm_attention, flash_norm_attention, attention_arguments(extents));
}

Outcome RandomCaller::wide_attention(Extents extents) {
  FlashNormAttentionArguments forward = attention_arguments(extents);
  forward.attended = heads_like(forward.inputs.q);
  forward.inputs.q.dtype = forward.output.dtype = kFloat;  // No tensor map reads these.
  if (one_in(2)) {
    return run(plan_operation, run_operation, WideAttentionArguments{forward});
  }
  FlashNormAttentionBackwardArguments backward = backward_after(forward);
  backward.gradients = {maybe(forward.output), heads_like(forward.inputs.k)};
  return run(plan_operation, run_operation, WideAttentionBackwardArguments{backward});
}

Outcome RandomCaller::attention_backward(Extents extents) {
  const FlashNormAttentionArguments forward = attention_arguments(extents);
  const ConstHeads& q = forward.inputs.q;
  const auto parameter = [&](const std::optional<Norm>& owner) {
    return when(owner && one_in(2), vector(q.heads * q.head_size, kFloat));
  };
  FlashNormAttentionBackwardArguments backward = backward_after(forward);
  backward.gradients = {heads_like(q), maybe(heads_like(forward.inputs.k)),
                        maybe(heads_like(forward.inputs.v))};
  backward.grad_pre_norm_weight = parameter(forward.norms.pre_norm);
  backward.grad_post_norm_weight = parameter(forward.norms.post_norm);
  backward.deterministic = one_in(2);
  return run(plan_flash_norm_attention_backward, flash_norm_attention_backward, backward);
}

}  // namespace freenorm::detail
