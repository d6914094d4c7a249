// gdpa and flash_norm_attention: validate, plan, launch.
#include <array>
#include <cmath>

#include "attention/attention_params.h"
#include "device/layout.h"
#include "host/attention_planner.h"
#include "host/errors.h"
#include "host/launch.h"
#include "host/validate.h"

namespace freenorm {
namespace detail {
namespace {

// A batch of no sequences has no K or V to describe.
CUtensorMap box_map(const ConstHeads& view) {
  return view.batch > 0 ? tensor_map(view, kBoxEdge) : CUtensorMap{};
}

TokenMaps token_maps(const std::optional<Heads>& view) {
  return view ? TokenMaps{tensor_map(*view, kWarpRows), tensor_map(*view, 1)} : TokenMaps{};
}

AttentionParams lower(const AttentionInputs& inputs, const AttentionNorms& norms,
                      const AttentionConfig& config, void* mailboxes) {
  const auto heads = static_cast<int>(inputs.q.heads);
  return {.q = box_map(inputs.q),
          .k = box_map(inputs.k),
          .v = box_map(inputs.v),
          .schedule = config.schedule,
          .exchange = {config.transport, heads * kHeadSize, mailboxes},
          .pre_norm = detail::lower(norms.pre_norm.value_or(Norm{})),
          .post_norm = detail::lower(norms.post_norm.value_or(Norm{})),
          .heads = heads,
          .scale = inputs.scale.value_or(1 / std::sqrt(float{kHeadSize})),
          .activation = inputs.activation,
          .has_pre_norm = norms.pre_norm.has_value(),
          .has_post_norm = norms.post_norm.has_value(),
          .inner_residual = norms.inner_residual,
          .outer_residual = norms.outer_residual};
}

void run(const FlashNormAttentionArguments& arguments, const AttentionConfig& config,
         Workspace workspace, Stream stream) {
  const AttentionKernel kernel = attention_forward_kernel(arguments.inputs.q.dtype);
  const Launcher launcher(kernel.function, kernel.threads, kernel.shared_bytes);
  AttentionParams params = lower(arguments.inputs, arguments.norms, config, workspace.data);
  AttentionForwardParams results{
      .output = token_maps(arguments.output),
      .normalized = token_maps(arguments.normalized),
      .padded = arguments.output,
      .statistics = {floats_of(arguments.pre_mean), floats_of(arguments.pre_rstd),
                     floats_of(arguments.post_rstd)},
      .stores_normalized = arguments.normalized.has_value()};
  std::array<void*, 2> pointers{&params, &results};
  launcher.launch(config.plan.ctas, config.plan.cluster_size, residency_for(config.transport),
                  pointers.data(), stream);
}

constexpr AttentionNorms kNothingAround{std::nullopt, std::nullopt, false, false};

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
