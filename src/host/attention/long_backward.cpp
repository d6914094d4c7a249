// Launches each step in turn.
#include "host/attention/long_backward.h"

#include "attention/long_keys/head_passes.h"
#include "device/layout.h"
#include "host/attention/launch.h"
#include "host/normalize/backward.h"
#include "host/runtime/cuda_check.h"
#include "streaming/streaming_norm.h"

namespace freenorm::detail {
namespace {

void launch_attention(const AttentionLauncher& launcher,
                      const FlashNormAttentionBackwardArguments& arguments,
                      const AttentionConfig& config, const LongBackwardSteps& steps,
                      const LongBackwardSteps::Attention& attention, Stream stream) {
  AttentionInputs inputs = arguments.inputs;
  inputs.q = attention.n;
  LongKeysParams params = long_keys_params(inputs, kNothingAround, config, nullptr);
  params.queue = attention.queue;
  const auto of_keys = [&](const std::optional<Heads>& view) {
    return by_sequence(view.value_or(Heads{}), params.keys);
  };
  LongKeysGradients grads{
      .grad_z = head_map(by_sequence(attention.grad_z, params.queries)),
      .grad_n = attention.grad_n ? interleaved_map(*attention.grad_n) : CUtensorMap{},
      // A norm's backward pass skips the padding.
      .grad_q = steps.to_grad_q ? Heads{} : arguments.gradients.q.value_or(Heads{}),
      .grad_k = of_keys(arguments.gradients.k),
      .grad_v = of_keys(arguments.gradients.v),
      .log_sums = floats_of(arguments.log_sums),
      .dots = steps.dots.value_or(nullptr),
      .progress = attention.progress,
      .needs_grad_n = attention.grad_n.has_value()};
  launcher.launch_attention(config, &params, &grads, stream);
}

}  // namespace

void launch_long_backward(const FlashNormAttentionBackwardArguments& arguments,
                          const AttentionConfig& config, const LongBackwardSteps& steps,
                          Stream stream) {
  const AttentionLauncher launcher(long_keys_backward_kernel(kind_of(arguments.inputs)));
  const Sequences queries = queries_of(arguments.inputs);
  const auto add = [&](const HeadSum& step) {
    check(launch_add_heads(step.sum, step.a, step.b, queries, stream), "launching a sum of heads");
  };
  const auto through_norm = [&](const std::optional<NormStep>& step) {
    if (step) {
      launch_norm_backward(step->arguments, step->config, queries, Carver(step->workspace), stream);
    }
  };

  for (const HeadSum& copy : steps.copies) {
    add(copy);
  }
  if (const auto& step = steps.pre_norm; step && step->x.rows > 0) {
    check(launch_streaming_norm({.x = step->x, .norm = lower(step->norm), .output = step->output},
                                stream),
          "launching the streaming norm");
  }
  through_norm(steps.post_norm_backward);
  if (steps.attention) {
    if (steps.dots && arguments.attended) {
      check(launch_dot_heads(*steps.dots, steps.attention->grad_z, *arguments.attended, stream),
            "launching softmax's dot products");
    }
    clear(steps.zeroed, stream);
    launch_attention(launcher, arguments, config, steps, *steps.attention, stream);
  }
  through_norm(steps.pre_norm_backward);
  if (steps.to_grad_q) {
    add(*steps.to_grad_q);
  }
}

}  // namespace freenorm::detail
