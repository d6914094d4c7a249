// gdpa and flash_norm_attention: validate, plan, launch.
#include "device/layout.h"
#include "host/attention/launch.h"
#include "host/attention/norms_apart.h"
#include "host/attention/operation.h"
#include "host/attention/portable.h"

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
  const AttentionLauncher launcher(short_keys_forward_kernel(arguments.inputs.q.dtype));
  ShortKeysParams params = short_keys_params(arguments.inputs, arguments.norms, config, parts);
  AttentionForwardParams results = results_of(arguments);
  launcher.launch_attention(config, &params, &results, stream);
}

void launch_long(const FlashNormAttentionArguments& arguments, const AttentionConfig& config,
                 const AttentionWorkspace& parts, Stream stream) {
  const AttentionLauncher launcher(long_keys_forward_kernel(kind_of(arguments.inputs)));
  LongKeysParams params = long_keys_params(arguments.inputs, arguments.norms, config, parts);
  LongKeysResults results{results_of(arguments), arguments.attended.value_or(Heads{}),
                          floats_of(arguments.log_sums)};
  for (Heads* result : {&results.output, &results.normalized, &results.attended}) {
    *result = by_sequence(*result, params.queries);
  }
  launcher.launch_attention(config, &params, &results, stream);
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
  AttentionConfig config = attention_config(arguments, site.device());
  if (config.has_norms_apart) {
    config.plan.workspace_bytes += norms_apart_bytes(arguments);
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
  prepared.has_norms_apart ? launch_norms_apart(arguments, parts.rest, site.stream, launch_kernel)
                           : launch_kernel(arguments);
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
