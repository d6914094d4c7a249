// Runs the launches of a LongBackwardPlan in order.
#include "host/attention/long_backward.h"

#include "attention/head_passes.h"
#include "device/layout.h"
#include "host/attention/launch.h"
#include "host/attention/portable.h"
#include "host/attention/split_results.h"
#include "host/normalize/backward.h"
#include "host/runtime/cuda_check.h"
#include "streaming/streaming_norm.h"

namespace freenorm::detail {
namespace {

void launch_long_keys(const FlashNormAttentionBackwardArguments& arguments,
                      const AttentionConfig& config, const AttentionWorkspace& parts,
                      const LongBackwardPlan& plan, const LongBackwardPlan::Attention& attention,
                      Stream stream) {
  const AttentionLauncher launcher(long_keys_backward_kernel(kind_of(arguments.inputs)));
  AttentionInputs inputs = arguments.inputs;
  inputs.q = attention.n;
  LongKeysParams params = long_keys_params(inputs, kNothingAround, config, parts);
  const auto of_keys = [&](const std::optional<Heads>& view) {
    return by_sequence(view.value_or(Heads{}), params.keys);
  };
  SplitResults splits(config.splits.count(), params.keys, parts.splits);
  LongKeysGradients grads{.grad_z = head_map(by_sequence(attention.grad_z, params.queries)),
                          .grad_n = attention.grad_n
                                        ? interleaved_map(*attention.grad_n, inputs.q.head_size)
                                        : CUtensorMap{},
                          .grad_q = attention.padded_grad_q,
                          .grad_k = of_keys(arguments.gradients.k),
                          .grad_v = of_keys(arguments.gradients.v),
                          .grad_k_parts = splits.summed(arguments.gradients.k.value_or(Heads{})),
                          .grad_v_parts = splits.summed(arguments.gradients.v.value_or(Heads{})),
                          .lse = floats_of(arguments.log_sums),
                          .dots = plan.dots.value_or(nullptr),
                          .progress = attention.progress,
                          .needs_grad_n = attention.grad_n.has_value()};
  launcher.launch_attention(config, &params, &grads, stream);
  splits.merge(/*is_on_hopper=*/true, stream);
}

}  // namespace

void launch_long_backward(const FlashNormAttentionBackwardArguments& arguments,
                          const AttentionConfig& config, const AttentionWorkspace& parts,
                          const LongBackwardPlan& plan, Stream stream) {
  const Sequences queries = queries_of(arguments.inputs);
  const auto add = [&](const HeadSum& launch) {
    check(launch_add_heads(launch.sum, launch.a, launch.b, queries, stream),
          "launching a sum of heads");
  };
  const auto through_norm = [&](const std::optional<NormBackwardLaunch>& launch) {
    if (launch) {
      launch_norm_backward(launch->arguments, launch->config, queries, launch->workspace, stream);
    }
  };

  for (const HeadSum& copy : plan.copies) {
    add(copy);
  }
  if (const auto& launch = plan.pre_norm; launch && launch->x.rows > 0) {
    check(launch_streaming_norm(
              {.x = launch->x, .norm = lower(launch->norm), .output = launch->output}, stream),
          "launching the streaming norm");
  }
  through_norm(plan.post_norm_backward);
  if (plan.attention) {
    if (plan.dots && arguments.attended) {
      check(launch_dot_heads(*plan.dots, plan.attention->grad_z, *arguments.attended, stream),
            "launching softmax's dot products");
    }
    if (plan.zeroed.bytes > 0) {
      check(cudaMemsetAsync(plan.zeroed.data, 0, plan.zeroed.bytes, stream), "clearing the sums");
    }
    config.is_portable()
        ? launch_portable(arguments, config, parts, plan, *plan.attention, stream)
        : launch_long_keys(arguments, config, parts, plan, *plan.attention, stream);
  }
  through_norm(plan.pre_norm_backward);
  if (plan.to_grad_q) {
    add(*plan.to_grad_q);
  }
}

}  // namespace freenorm::detail
