// normalize_backward and fold_backward: validate, plan, launch.
#include "host/normalize/backward.h"

#include "device/layout.h"
#include "host/normalize/block_planner.h"
#include "host/normalize/operation.h"
#include "host/runtime/column_parts.h"
#include "host/runtime/cuda_check.h"
#include "streaming/block/block_backward.h"
#include "streaming/fold/fold_backward.h"
#include "streaming/streaming_backward.h"

namespace freenorm {
namespace detail {

StreamingConfig prepare(const NormalizeBackwardArguments& arguments, Purpose purpose,
                        const Site& site) {
  validate(arguments, purpose);
  return streaming_config(arguments, site.device());
}

StreamingConfig prepare(const FoldBackwardArguments& arguments, Purpose purpose, const Site& site) {
  validate(arguments, purpose);
  return streaming_config(arguments, site.device());
}

void launch(const NormalizeBackwardArguments& arguments, const StreamingConfig& prepared,
            Workspace workspace, const Site& site) {
  if (has_block_options(arguments)) {
    check(launch_block_backward(block_params(arguments, prepared, workspace.data), prepared.shape,
                                site.stream),
          "launching a block's streaming backward pass");
  } else {
    launch_norm_backward(arguments, prepared, {}, workspace, site.stream);
  }
}

void launch(const FoldBackwardArguments& arguments, const StreamingConfig& prepared,
            Workspace workspace, const Site& site) {
  const StreamingWorkspace parts = lay_out(arguments, prepared, workspace.data);
  check(launch_fold_backward(
            {.norm = lower(arguments.norm),
             .weight = arguments.weight,
             .grad_folded = arguments.grad_folded.value_or(ConstMatrix{}),
             .grad_bias = floats_of(arguments.grad_bias),
             .grad_weight = arguments.grad_weight.value_or(Matrix{}),
             .grad_norm_weight = column_sums(arguments.grad_norm_weight, parts.grad_norm_weight),
             .grad_norm_bias = column_sums(arguments.grad_norm_bias, parts.grad_norm_bias),
             .queues = parts.queues},
            prepared.shape, site.stream),
        "launching the fold's backward pass");
}

void launch_norm_backward(const NormalizeBackwardArguments& arguments,
                          const StreamingConfig& config, const Sequences& sequences,
                          Workspace workspace, Stream stream) {
  const StreamingWorkspace parts = lay_out(arguments, config, workspace.data);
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
             .grad_norm_weight = column_sums(arguments.grad_norm_weight, parts.grad_norm_weight),
             .grad_norm_bias = column_sums(arguments.grad_norm_bias, parts.grad_norm_bias),
             .grad_bias = column_sums(arguments.grad_bias, parts.grad_bias),
             .segment_sums = parts.segment_sums,
             .queues = parts.queues,
             .shared_bytes = config.shared_bytes,
             .sequences = sequences},
            config.shape, stream),
        "launching the streaming backward pass");
}

}  // namespace detail

Status plan_normalize_backward(const NormalizeBackwardArguments& arguments, Plan& plan,
                               Stream stream) {
  return detail::plan_operation(arguments, plan, stream);
}

Status normalize_backward(const NormalizeBackwardArguments& arguments, Workspace workspace,
                          Stream stream) {
  return detail::run_operation(arguments, workspace, stream);
}

Status plan_fold_backward(const FoldBackwardArguments& arguments, Plan& plan, Stream stream) {
  return detail::plan_operation(arguments, plan, stream);
}

Status fold_backward(const FoldBackwardArguments& arguments, Workspace workspace, Stream stream) {
  return detail::run_operation(arguments, workspace, stream);
}

}  // namespace freenorm
