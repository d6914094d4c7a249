// gdpa and flash_norm_attention: validate, plan, launch.
#include "device/layout.h"
#include "host/attention_launch.h"
#include "host/errors.h"
#include "host/validate.h"

namespace freenorm {
namespace detail {
namespace {

void run(const FlashNormAttentionArguments& arguments, const AttentionConfig& config,
         Workspace workspace, Stream stream) {
  const AttentionLauncher launcher(attention_forward_kernel(arguments.inputs.q.dtype));
  AttentionForwardParams results{
      .output = arguments.output,
      .normalized = arguments.normalized.value_or(Heads{}),
      .statistics = {floats_of(arguments.pre_mean), floats_of(arguments.pre_rstd),
                     floats_of(arguments.post_rstd)},
      .saves_statistics = arguments.pre_mean || arguments.pre_rstd || arguments.post_rstd};
  launcher.launch_attention(arguments.inputs, arguments.norms, config, workspace.data, &results,
                            stream);
}

FlashNormAttentionArguments alone(const GdpaArguments& arguments) {
  return {.inputs = arguments.inputs,
          .norms = kNothingAround,
          .output = arguments.output,
          .request = arguments.request};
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
      run(arguments, config, workspace, stream);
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
