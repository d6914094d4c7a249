// From a call's inputs and norms to the parameters of the attention kernels.
#include "host/attention_launch.h"

#include <array>
#include <cmath>

namespace freenorm::detail {

CUtensorMap head_map(const std::optional<ConstHeads>& view) {
  return view && view->batch > 0 && view->tokens > 0 ? tensor_map(*view, kBoxEdge) : CUtensorMap{};
}

void AttentionLauncher::launch_attention(const AttentionInputs& inputs, const AttentionNorms& norms,
                                         const AttentionConfig& config, void* mailboxes,
                                         void* pass_params, Stream stream) const {
  const auto heads = static_cast<int>(inputs.q.heads);
  const Norm pre_norm = norms.pre_norm.value_or(Norm{});
  const Norm post_norm = norms.post_norm.value_or(Norm{});
  AttentionParams params{.q = head_map(inputs.q),
                         .k = head_map(inputs.k),
                         .v = head_map(inputs.v),
                         .schedule = config.schedule,
                         .exchange = {config.transport, heads * kHeadSize, mailboxes},
                         .pre_norm = lower(pre_norm),
                         .post_norm = lower(post_norm),
                         .heads = heads,
                         .columns = static_cast<float>(heads * kHeadSize),
                         .scale = inputs.scale.value_or(1 / std::sqrt(float{kHeadSize})),
                         .activation = inputs.activation,
                         .options = {.has_pre_norm = norms.pre_norm.has_value(),
                                     .subtracts_mean = pre_norm.kind == NormKind::kLayer,
                                     .has_pre_affine = pre_norm.weight || pre_norm.bias,
                                     .has_post_norm = norms.post_norm.has_value(),
                                     .has_post_gain = post_norm.weight.has_value(),
                                     .inner_residual = norms.inner_residual,
                                     .outer_residual = norms.outer_residual}};
  std::array<void*, 2> arguments{&params, pass_params};
  launch(config.plan.ctas, config.plan.cluster_size, residency_for(config.transport),
         arguments.data(), stream);
}

}  // namespace freenorm::detail
