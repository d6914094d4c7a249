// gdpa_backward and flash_norm_attention_backward: validate, plan, launch.
#include <algorithm>
#include <array>

#include "device/layout.h"
#include "host/attention/launch.h"
#include "host/attention/long_backward.h"
#include "host/attention/operation.h"
#include "host/runtime/column_parts.h"
#include "host/runtime/cuda_check.h"

namespace freenorm {
namespace detail {
namespace {

void launch_short_backward(const FlashNormAttentionBackwardArguments& arguments,
                           const AttentionConfig& config, const ShortBackwardWorkspace& parts,
                           Stream stream) {
  const std::array sums{column_sums(arguments.grad_pre_norm_weight, parts.grad_pre_norm_weight),
                        column_sums(arguments.grad_pre_norm_bias, parts.grad_pre_norm_bias),
                        column_sums(arguments.grad_post_norm_weight, parts.grad_post_norm_weight)};
  const AttentionLauncher launcher(
      short_keys_backward_kernel({.dtype = arguments.inputs.q.dtype,
                                  .is_bare = options_of(arguments.norms).is_bare_block() &&
                                             std::ranges::none_of(sums, &ColumnSums::wanted),
                                  .has_kv_blocks = arguments.inputs.k.tokens > kKvBlockKeys}));
  const auto& [grad_q, grad_k, grad_v] = arguments.gradients;
  ShortKeysGradients grads{
      .grad_output = head_map(arguments.grad_output),
      .normalized = head_map(arguments.normalized),
      .grad_q = grad_q.value_or(Heads{}),
      .grad_k = {grad_k.value_or(Heads{}), parts.grad_k},
      .grad_v = {grad_v.value_or(Heads{}), parts.grad_v},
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
        short_keys_params(arguments.inputs, arguments.norms, config, parts.common);
    launcher.launch_attention(config, &params, &grads, stream);
  }
  check(launch_finish_key_gradients(config.schedule, grads.grad_k, grads.grad_v, stream),
        "launching the sums of the keys' gradients");
  check(launch_add_parts(sums, config.schedule.slices() * kWarpsPerGroup,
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

AttentionConfig prepare(const FlashNormAttentionBackwardArguments& arguments, Purpose purpose,
                        const Site& site) {
  validate(arguments, purpose);
  return attention_config(arguments, site.device());
}

void launch(const FlashNormAttentionBackwardArguments& arguments, const AttentionConfig& prepared,
            Workspace workspace, const Site& site) {
  if (prepared.plan.has_long_keys) {
    const AttentionWorkspace parts = lay_out(prepared, workspace.data);
    const GradN grad_n = prepared.is_portable() ? GradN::kWhole : GradN::kSummed;
    launch_long_backward(
        arguments, prepared, parts,
        long_backward_plan(arguments, grad_n, site.device(), parts.rest, prepared.splits.count()),
        site.stream);
  } else {
    launch_short_backward(arguments, prepared, lay_out(arguments, prepared, workspace.data),
                          site.stream);
  }
}

}  // namespace detail

Status plan_flash_norm_attention_backward(const FlashNormAttentionBackwardArguments& arguments,
                                          Plan& plan, Stream stream) {
  return detail::plan_operation(arguments, plan, stream);
}

Status flash_norm_attention_backward(const FlashNormAttentionBackwardArguments& arguments,
                                     Workspace workspace, Stream stream) {
  return detail::run_operation(arguments, workspace, stream);
}

Status plan_gdpa_backward(const GdpaBackwardArguments& arguments, Plan& plan, Stream stream) {
  return plan_flash_norm_attention_backward(detail::alone(arguments), plan, stream);
}

Status gdpa_backward(const GdpaBackwardArguments& arguments, Workspace workspace, Stream stream) {
  return flash_norm_attention_backward(detail::alone(arguments), workspace, stream);
}

}  // namespace freenorm
