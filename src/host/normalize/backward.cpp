// normalize_backward and fold_backward: validate, plan, launch.
#include "host/normalize/backward.h"

#include "device/layout.h"
#include "host/runtime/column_parts.h"
#include "host/runtime/cuda_check.h"
#include "host/validate/validate.h"
#include "streaming/fold_backward.h"
#include "streaming/streaming_backward.h"

namespace freenorm {
namespace detail {
namespace {

void launch(const NormalizeBackwardArguments& arguments, const StreamingConfig& config,
            WorkspaceAllocator workspace, Stream stream) {
  launch_norm_backward(arguments, config, {}, workspace, stream);
}

void launch(const FoldBackwardArguments& arguments, const StreamingConfig& config,
            WorkspaceAllocator workspace, Stream stream) {
  check(launch_fold_backward({.norm = lower(arguments.norm),
                              .weight = arguments.weight,
                              .grad_folded = arguments.grad_folded.value_or(ConstMatrix{}),
                              .grad_bias = floats_of(arguments.grad_bias),
                              .grad_weight = arguments.grad_weight.value_or(Matrix{}),
                              .grad_norm_weight = allocate_column_sums(
                                  workspace, arguments.grad_norm_weight, config.parts_bytes),
                              .grad_norm_bias = allocate_column_sums(
                                  workspace, arguments.grad_norm_bias, config.parts_bytes)},
                             config.shape, stream),
        "launching the fold's backward pass");
}

template <class Arguments>
Status plan_streaming(const Arguments& arguments, Plan& plan) {
  return status_of([&] {
    validate(arguments, Purpose::kPlan);
    plan = streaming_config(arguments, current_device_facts()).plan;
  });
}

template <class Arguments>
Status run_streaming(const Arguments& arguments, Workspace workspace, Stream stream) {
  return status_of([&] {
    validate(arguments, Purpose::kRun);
    const StreamingConfig config = streaming_config(arguments, current_device_facts());
    validate(workspace, config.plan.workspace_bytes);
    launch(arguments, config, WorkspaceAllocator(workspace), stream);
  });
}

}  // namespace

void launch_norm_backward(const NormalizeBackwardArguments& arguments,
                          const StreamingConfig& config, const Sequences& sequences,
                          WorkspaceAllocator workspace, Stream stream) {
  auto* segment_sums = workspace.allocate<SegmentSums>(config.segment_sums_bytes);
  check(launch_streaming_backward(
            {.grad_output = arguments.grad_output,
             .x = arguments.x,
             .is_normalized = arguments.is_normalized,
             .corrects_rounding = arguments.is_normalized,
             .mean = floats_of(arguments.mean),
             .rstd = static_cast<const float*>(arguments.rstd.data),
             .norm = lower(arguments.norm),
             .grad_sum = arguments.grad_sum.value_or(ConstMatrix{}),
             .grad_input = arguments.grad_input.value_or(Matrix{}),
             .grad_input_copy = arguments.grad_input_copy.value_or(Matrix{}),
             .grad_norm_weight =
                 allocate_column_sums(workspace, arguments.grad_norm_weight, config.parts_bytes),
             .grad_norm_bias =
                 allocate_column_sums(workspace, arguments.grad_norm_bias, config.parts_bytes),
             .grad_bias = allocate_column_sums(workspace, arguments.grad_bias, config.parts_bytes),
             .segment_sums = segment_sums,
             .shared_bytes = current_device_facts().shared_bytes,
             .sequences = sequences},
            config.shape, stream),
        "launching the streaming backward pass");
}

}  // namespace detail

Status plan_normalize_backward(const NormalizeBackwardArguments& arguments, Plan& plan) {
  return detail::plan_streaming(arguments, plan);
}

Status normalize_backward(const NormalizeBackwardArguments& arguments, Workspace workspace,
                          Stream stream) {
  return detail::run_streaming(arguments, workspace, stream);
}

Status plan_fold_backward(const FoldBackwardArguments& arguments, Plan& plan) {
  return detail::plan_streaming(arguments, plan);
}

Status fold_backward(const FoldBackwardArguments& arguments, Workspace workspace, Stream stream) {
  return detail::run_streaming(arguments, workspace, stream);
}

}  // namespace freenorm
