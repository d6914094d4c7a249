// Turns a call's inputs and norms into the parameters of the attention kernels.
#include "host/attention/launch.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace freenorm::detail {
namespace {

AttentionParams attention_params(const AttentionInputs& inputs, const AttentionNorms& norms,
                                 const AttentionConfig& config, const AttentionWorkspace& parts) {
  const auto columns = static_cast<int>(inputs.q.heads * inputs.q.head_size);
  return {.q = head_map(inputs.q),
          .k = head_map(inputs.k),
          .v = head_map(inputs.v),
          .queues = config.queues.in(parts.queues),
          .exchange = {config.transport, columns, parts.mailboxes},
          .pre_norm = lower(norms.pre_norm.value_or(Norm{})),
          .post_norm = lower(norms.post_norm.value_or(Norm{})),
          .heads = static_cast<int>(inputs.q.heads),
          .columns = static_cast<float>(columns),
          .scale = scale_of(inputs),
          .activation = inputs.activation,
          .options = options_of(norms)};
}

int window_side(std::int64_t side) {
  return side == Window::kUnbounded
             ? WindowMask::kUnbounded
             : static_cast<int>(std::min<std::int64_t>(side, WindowMask::kUnbounded));
}

}  // namespace

NormOptions options_of(const AttentionNorms& norms) {
  const Norm pre_norm = norms.pre_norm.value_or(Norm{});
  return {.has_pre_norm = norms.pre_norm.has_value(),
          .subtracts_mean = pre_norm.kind == NormKind::kLayer,
          .has_pre_affine = pre_norm.weight || pre_norm.bias,
          .has_post_norm = norms.post_norm.has_value(),
          .has_post_gain = norms.post_norm && norms.post_norm->weight,
          .inner_residual = norms.inner_residual,
          .outer_residual = norms.outer_residual};
}

float scale_of(const AttentionInputs& inputs) {
  return inputs.scale.value_or(1 / std::sqrt(static_cast<float>(inputs.q.head_size)));
}

WindowMask window_of(const AttentionInputs& inputs) {
  return {window_side(inputs.window.left), window_side(inputs.window.right)};
}

// The kernels only read the mask.
BlockMask mask_of(const AttentionInputs& inputs) {
  return inputs.mask ? BlockMask::of(inputs.mask->shape, const_cast<void*>(inputs.mask->data))
                     : BlockMask{};
}

CUtensorMap head_map(const std::optional<ConstHeads>& view) {
  return view && view->batch > 0 && view->tokens > 0 ? tensor_map(*view, kBoxRows) : CUtensorMap{};
}

ShortKeysParams short_keys_params(const AttentionInputs& inputs, const AttentionNorms& norms,
                                  const AttentionConfig& config, const AttentionWorkspace& parts) {
  return {attention_params(inputs, norms, config, parts), config.schedule,
          ceil_div(static_cast<int>(inputs.k.tokens), kKvBlockKeys)};
}

LongKeysParams long_keys_params(const AttentionInputs& inputs, const AttentionNorms& norms,
                                const AttentionConfig& config, const AttentionWorkspace& parts) {
  const Sequences queries = queries_of(inputs);
  const Sequences keys = keys_of(inputs);
  AttentionInputs seen = inputs;
  seen.q = by_sequence(inputs.q, queries);
  // With no keys at all, the forward kernel loads rows before the first, which any map will give.
  seen.k = keys.rows > 0 ? by_sequence(inputs.k, keys) : seen.q;
  seen.v = keys.rows > 0 ? by_sequence(inputs.v, keys) : seen.q;
  return {attention_params(seen, norms, config, parts),
          queries,
          keys,
          config.work_tiles,
          window_of(inputs),
          static_cast<int>(config.transport == Transport::kNone ? 1 : inputs.q.heads),
          static_cast<int>(inputs.q.heads / inputs.k.heads),
          static_cast<int>(inputs.q.batch * inputs.q.tokens),
          mask_of(inputs),
          lower(inputs.dropout),
          config.splits};
}

LongKeysKind kind_of(const AttentionInputs& inputs) {
  return {inputs.q.dtype, padded_head_size(inputs.q.head_size), inputs.softmax,
          lower(inputs.dropout).is_present()};
}

void AttentionLauncher::launch_attention(const AttentionConfig& config, void* params,
                                         void* pass_params, Stream stream) const {
  std::array<void*, 2> arguments{params, pass_params};
  launch(config.plan.ctas, config.plan.cluster_size, arguments.data(), stream);
}

}  // namespace freenorm::detail
