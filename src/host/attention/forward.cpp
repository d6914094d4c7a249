// gdpa and flash_norm_attention: validate, plan, launch.
#include "device/layout.h"
#include "host/attention/launch.h"
#include "host/attention/operation.h"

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
  ShortKeysParams params =
      short_keys_params(arguments.inputs, arguments.norms, config, parts.mailboxes);
  AttentionForwardParams results = results_of(arguments);
  launcher.launch_attention(config, &params, &results, stream);
}

void launch_long(const FlashNormAttentionArguments& arguments, const AttentionConfig& config,
                 const AttentionWorkspace& parts, Stream stream) {
  const AttentionLauncher launcher(long_keys_forward_kernel(kind_of(arguments.inputs)));
  LongKeysParams params =
      long_keys_params(arguments.inputs, arguments.norms, config, parts.mailboxes);
  params.queue = parts.queue;
  LongKeysResults results{results_of(arguments), arguments.attended.value_or(Heads{}),
                          floats_of(arguments.log_sums)};
  for (Heads* result : {&results.output, &results.normalized, &results.attended}) {
    *result = by_sequence(*result, params.queries);
  }
  clear({params.queue, config.queue_bytes}, stream);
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

AttentionConfig prepare(const FlashNormAttentionArguments& arguments, Purpose purpose) {
  validate(arguments, purpose);
  return attention_config(arguments, current_device_facts());
}

void launch(const FlashNormAttentionArguments& arguments, const AttentionConfig& prepared,
            Workspace workspace, Stream stream) {
  if (prepared.plan.ctas > 0) {
    const auto launch_kernel = prepared.plan.has_long_keys ? launch_long : launch_short;
    launch_kernel(arguments, prepared, lay_out(prepared, workspace.data), stream);
  }
}

}  // namespace detail

Status plan_flash_norm_attention(const FlashNormAttentionArguments& arguments, Plan& plan) {
  return detail::plan_operation(arguments, plan);
}

Status flash_norm_attention(const FlashNormAttentionArguments& arguments, Workspace workspace,
                            Stream stream) {
  return detail::run_operation(arguments, workspace, stream);
}

Status plan_gdpa(const GdpaArguments& arguments, Plan& plan) {
  return plan_flash_norm_attention(detail::alone(arguments), plan);
}

Status gdpa(const GdpaArguments& arguments, Workspace workspace, Stream stream) {
  return flash_norm_attention(detail::alone(arguments), workspace, stream);
}

}  // namespace freenorm
