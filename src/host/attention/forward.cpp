// gdpa and flash_norm_attention: validate, plan, launch.
#include "device/layout.h"
#include "host/attention/launch.h"
#include "host/runtime/errors.h"
#include "host/runtime/workspace.h"
#include "host/validate/validate.h"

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
                  Workspace workspace, Stream stream) {
  const AttentionLauncher launcher(short_keys_forward_kernel(arguments.inputs.q.dtype));
  ShortKeysParams params =
      short_keys_params(arguments.inputs, arguments.norms, config, workspace.data);
  AttentionForwardParams results = results_of(arguments);
  launcher.launch_attention(config, &params, &results, stream);
}

void launch_long(const FlashNormAttentionArguments& arguments, const AttentionConfig& config,
                 Workspace workspace, Stream stream) {
  const AttentionLauncher launcher(long_keys_forward_kernel(kind_of(arguments.inputs)));
  WorkspaceAllocator parts(workspace);
  LongKeysParams params = long_keys_params(arguments.inputs, arguments.norms, config,
                                           parts.allocate(config.mailbox_bytes));
  params.queue = parts.allocate<int>(config.queue_bytes);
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
}  // namespace detail

Status plan_flash_norm_attention(const FlashNormAttentionArguments& arguments, Plan& plan) {
  using namespace detail;
  return status_of([&] {
    validate(arguments, Purpose::kPlan);
    plan = attention_config(arguments, current_device_facts()).plan;
  });
}

Status flash_norm_attention(const FlashNormAttentionArguments& arguments, Workspace workspace,
                            Stream stream) {
  using namespace detail;
  return status_of([&] {
    validate(arguments, Purpose::kRun);
    const AttentionConfig config = attention_config(arguments, current_device_facts());
    validate(workspace, config.plan.workspace_bytes);
    if (config.plan.ctas > 0) {
      (config.plan.has_long_keys ? launch_long : launch_short)(arguments, config, workspace,
                                                               stream);
    }
  });
}

Status plan_gdpa(const GdpaArguments& arguments, Plan& plan) {
  return plan_flash_norm_attention(detail::alone(arguments), plan);
}

Status gdpa(const GdpaArguments& arguments, Workspace workspace, Stream stream) {
  return flash_norm_attention(detail::alone(arguments), workspace, stream);
}

}  // namespace freenorm
