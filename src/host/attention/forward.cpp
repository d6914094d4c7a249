// gdpa and flash_norm_attention: validate, plan, launch.
#include "device/layout.h"
#include "host/attention/launch.h"
#include "host/attention/norms_apart.h"
#include "host/attention/operation.h"
#include "host/attention/portable.h"
#include "host/attention/split_results.h"

namespace freenorm {
namespace detail {
namespace {

AttentionForwardParams results_of(const FlashNormAttentionArguments& arguments) {
  return {.output = arguments.output,
          .normalized = arguments.normalized.value_or(Heads{}),
          .statistics = {floats_of(arguments.pre_mean), floats_of(arguments.pre_rstd),
                         floats_of(arguments.post_rstd)},
          .saves_statistics = arguments.pre_mean || arguments.pre_rstd || arguments.post_rstd};
}

void launch_short(const FlashNormAttentionArguments& arguments, const AttentionConfig& config,
                  const AttentionWorkspace& parts, Stream stream) {
  const AttentionLauncher launcher(short_keys_forward_kernel(
      {arguments.inputs.q.dtype, options_of(arguments.norms).is_bare_block()}));
  ShortKeysParams params = short_keys_params(arguments.inputs, arguments.norms, config, parts);
  AttentionForwardParams results = results_of(arguments);
  launcher.launch_attention(config, &params, &results, stream);
}

void launch_long(const FlashNormAttentionArguments& arguments, const AttentionConfig& config,
                 const AttentionWorkspace& parts, Stream stream) {
  LongKeysKind kind = kind_of(arguments.inputs);
  kind.splits = config.splits.count() > 1;
  const AttentionLauncher launcher(long_keys_forward_kernel(kind));
  LongKeysParams params = long_keys_params(arguments.inputs, arguments.norms, config, parts);
  SplitResults splits(config.splits.count(), params.queries, parts.splits);
  float* lse = floats_of(arguments.log_sums);
  LongKeysResults results{results_of(arguments), arguments.attended.value_or(Heads{}), lse,
                          splits.attention(arguments.output, arguments.inputs, lse)};
  for (Heads* result : {&results.output, &results.normalized, &results.attended}) {
    *result = by_sequence(*result, params.queries);
  }
  launcher.launch_attention(config, &params, &results, stream);
  splits.merge(/*is_on_hopper=*/true, stream);
}

// In decoding, a sequence has one query. The heads that share a head of k can then stand as the
// queries of one head, so that its keys are read once. Returns any other call as it is.
FlashNormAttentionArguments with_groups_as_tokens(FlashNormAttentionArguments call) {
  AttentionInputs& inputs = call.inputs;
  const bool tells_heads_apart = call.norms.pre_norm || call.norms.post_norm || call.attended ||
                                 call.log_sums || inputs.dropout.rate > 0 ||
                                 (inputs.mask && inputs.mask->shape.heads > 1);
  if (inputs.q.tokens != 1 || inputs.q_offsets || inputs.q.heads <= inputs.k.heads ||
      inputs.window.left != Window::kUnbounded || tells_heads_apart) {
    return call;
  }
  const auto regroup = [&](auto& view) {
    view.tokens = view.heads / inputs.k.heads;
    view.heads = inputs.k.heads;
    view.token_stride = view.head_stride;
    view.head_stride *= view.tokens;
  };
  regroup(inputs.q);
  regroup(call.output);
  inputs.window = {};  // No key lies to the right of a sequence's last query.
  return call;
}

FlashNormAttentionArguments alone(const GdpaArguments& arguments) {
  return {.inputs = arguments.inputs,
          .norms = kNothingAround,
          .output = arguments.output,
          .request = arguments.request,
          .log_sums = arguments.log_sums};
}

}  // namespace

AttentionConfig prepare(const FlashNormAttentionArguments& arguments, Purpose purpose,
                        const Site& site) {
  validate(arguments, purpose);
  const FlashNormAttentionArguments regrouped = with_groups_as_tokens(arguments);
  AttentionConfig config = attention_config(regrouped, site.device());
  if (config.has_norms_apart) {
    config.plan.workspace_bytes += norms_apart_bytes(regrouped);
  }
  return config;
}

void launch(const FlashNormAttentionArguments& arguments, const AttentionConfig& prepared,
            Workspace workspace, const Site& site) {
  if (prepared.plan.ctas == 0) {
    return;
  }
  const AttentionWorkspace parts = lay_out(prepared, workspace.data);
  const auto launch_kernel = [&](const FlashNormAttentionArguments& call) {
    if (prepared.is_portable()) {
      launch_portable(call, prepared, parts, site.stream);
    } else {
      (prepared.plan.has_long_keys ? launch_long : launch_short)(call, prepared, parts,
                                                                 site.stream);
    }
  };
  const FlashNormAttentionArguments regrouped = with_groups_as_tokens(arguments);
  prepared.has_norms_apart ? launch_norms_apart(regrouped, parts.rest, site.stream, launch_kernel)
                           : launch_kernel(regrouped);
}

}  // namespace detail

Status plan_flash_norm_attention(const FlashNormAttentionArguments& arguments, Plan& plan,
                                 Stream stream) {
  return detail::plan_operation(arguments, plan, stream);
}

Status flash_norm_attention(const FlashNormAttentionArguments& arguments, Workspace workspace,
                            Stream stream) {
  return detail::run_operation(arguments, workspace, stream);
}

Status plan_gdpa(const GdpaArguments& arguments, Plan& plan, Stream stream) {
  return plan_flash_norm_attention(detail::alone(arguments), plan, stream);
}

Status gdpa(const GdpaArguments& arguments, Workspace workspace, Stream stream) {
  return flash_norm_attention(detail::alone(arguments), workspace, stream);
}

}  // namespace freenorm
