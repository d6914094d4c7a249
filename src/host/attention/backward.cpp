// gdpa_backward and flash_norm_attention_backward: validate, plan, launch.
#include <array>

#include "device/layout.h"
#include "host/attention/launch.h"
#include "host/attention/long_backward.h"
#include "host/runtime/column_parts.h"
#include "host/runtime/cuda_check.h"
#include "host/validate/validate.h"

namespace freenorm {
namespace detail {
namespace {

void launch_short_backward(const FlashNormAttentionBackwardArguments& arguments,
                           const AttentionConfig& config, WorkspaceAllocator workspace,
                           Stream stream) {
  const AttentionLauncher launcher(short_keys_backward_kernel(arguments.inputs.q.dtype));
  void* mailboxes = workspace.allocate(config.mailbox_bytes);
  const auto of_keys = [&](const std::optional<Heads>& view) {
    return view ? KeyGradient{*view, workspace.allocate<float>(config.key_parts_bytes)}
                : KeyGradient{};
  };
  const auto of_parameter = [&](const std::optional<Vector>& totals) {
    return allocate_column_sums(workspace, totals, config.parameter_parts_bytes);
  };
  const std::array sums{of_parameter(arguments.grad_pre_norm_weight),
                        of_parameter(arguments.grad_pre_norm_bias),
                        of_parameter(arguments.grad_post_norm_weight)};
  const auto& [grad_q, grad_k, grad_v] = arguments.gradients;
  ShortKeysGradients grads{
      .grad_output = head_map(arguments.grad_output),
      .normalized = head_map(arguments.normalized),
      .grad_q = grad_q.value_or(Heads{}),
      .grad_k = of_keys(grad_k),
      .grad_v = of_keys(grad_v),
      .statistics = {floats_of(arguments.pre_mean), floats_of(arguments.pre_rstd),
                     floats_of(arguments.post_rstd)},
      .pre_gain_parts = sums[0].parts,
      .pre_bias_parts = sums[1].parts,
      .post_gain_parts = sums[2].parts,
      .needs_grad_n = grad_q || sums[0].wanted() || sums[1].wanted(),
      .needs_pre_affine =
          arguments.norms.pre_norm.value_or(Norm{}).weight || sums[0].wanted() || sums[1].wanted()};
  if (config.plan.ctas > 0) {
    ShortKeysParams params =
        short_keys_params(arguments.inputs, arguments.norms, config, mailboxes);
    launcher.launch_attention(config, &params, &grads, stream);
  }
  check(launch_finish_key_gradients(config.schedule, grads.grad_k, grads.grad_v, stream),
        "launching the sums of the keys' gradients");
  check(launch_add_parts(sums, config.schedule.peer_groups * kWarpsPerGroup,
                         static_cast<int>(arguments.inputs.q.heads) * kHeadSize, stream),
        "launching the sums of the parameters' gradients");
}

FlashNormAttentionBackwardArguments alone(const GdpaBackwardArguments& arguments) {
  return {.inputs = arguments.inputs,
          .norms = kNothingAround,
          .grad_output = arguments.grad_output,
          .gradients = arguments.gradients,
          .request = arguments.request,
          .attended = arguments.attended,
          .log_sums = arguments.log_sums,
          .deterministic = arguments.deterministic};
}

}  // namespace
}  // namespace detail

Status plan_flash_norm_attention_backward(const FlashNormAttentionBackwardArguments& arguments,
                                          Plan& plan) {
  using namespace detail;
  return status_of([&] {
    validate(arguments, Purpose::kPlan);
    plan = attention_config(arguments, current_device_facts()).plan;
  });
}

Status flash_norm_attention_backward(const FlashNormAttentionBackwardArguments& arguments,
                                     Workspace workspace, Stream stream) {
  using namespace detail;
  return status_of([&] {
    validate(arguments, Purpose::kRun);
    const DeviceFacts device = current_device_facts();
    const AttentionConfig config = attention_config(arguments, device);
    validate(workspace, config.plan.workspace_bytes);
    if (config.plan.has_long_keys) {
      launch_long_backward(arguments, config, long_backward_plan(arguments, device, workspace.data),
                           stream);
    } else {
      launch_short_backward(arguments, config, WorkspaceAllocator(workspace), stream);
    }
  });
}

Status plan_gdpa_backward(const GdpaBackwardArguments& arguments, Plan& plan) {
  return plan_flash_norm_attention_backward(detail::alone(arguments), plan);
}

Status gdpa_backward(const GdpaBackwardArguments& arguments, Workspace workspace, Stream stream) {
  return flash_norm_attention_backward(detail::alone(arguments), workspace, stream);
}

}  // namespace freenorm
