// Decides whether a call takes the portable kernels, and where its norms then run.
#include "host/attention/planning/portable_config.h"

#include <algorithm>

#include "host/attention/planning/long_backward_plan.h"
#include "host/attention/planning/requirements.h"
#include "host/attention/planning/work_estimates.h"
#include "host/attention/split_results.h"
#include "host/planner/planning.h"

namespace freenorm::detail {
namespace {

// Why the call takes the portable kernels, or null if it takes Hopper's.
const char* why_portable(const AttentionInputs& inputs, const PlanRequest& request,
                         const DeviceFacts& device) {
  if (request.path == Path::kPortable) {
    return "it was requested";
  }
  const char* reason = !device.is_hopper()               ? "the other kernels need a Hopper GPU"
                       : inputs.q.head_size > kLargeHead ? "the other kernels take heads up to 128"
                                                         : nullptr;
  if (reason != nullptr && !leaves_the_path_open(request)) {
    refuse(inputs, device);
  }
  return reason;
}

Plan portable_plan(const PortableGrid& grid, Operation operation, const char* reason) {
  return {.path = Path::kPortable,
          .tile_rows = grid.shape.rows(),
          .tile_columns = grid.shape.size,
          .cluster_size = 1,
          .ctas = grid.ctas() * grid.splits,
          .reason = reason,
          .operation = operation,
          .has_long_keys = true,
          .splits = grid.splits};
}

AttentionConfig with_portable_plan(AttentionConfig config, const AttentionInputs& inputs,
                                   const char* reason) {
  const PortableGrid& grid = config.by_query;
  config.splits_bytes = parts_bytes(grid.splits, inputs.q, inputs.softmax);
  config.plan = portable_plan(grid, Operation::kAttention, reason);
  config.plan.ctas = inputs.q.batch * inputs.q.tokens > 0 ? config.plan.ctas : 0;
  config.plan.workspace_bytes = lay_out(config, nullptr).bytes;
  return config;
}

// The decode kernel runs no norm or residual, so with those it must gain more than their passes
// cost.
std::optional<AttentionConfig> decode_config(const FlashNormAttentionArguments& arguments,
                                             const DeviceFacts& device) {
  constexpr double kFewestKeysForNormsApart = 1024;
  const AttentionInputs& inputs = arguments.inputs;
  const PlanRequest& request = arguments.request;
  const bool is_apart = needs_whole_rows(arguments);
  if (!suits_decoding(inputs) ||
      (!leaves_the_path_open(request) && request.path != Path::kPortable) ||
      (is_apart && rows_seen(keys_of(inputs), inputs.window) < kFewestKeysForNormsApart)) {
    return std::nullopt;
  }
  require_countable(inputs);
  const AttentionConfig config = with_portable_plan(
      {.has_norms_apart = is_apart, .by_query = decode_grid(inputs, device)}, inputs,
      is_apart
          ? "there are so few queries that the norms and the residuals run as streaming kernels"
          : "there are few queries");
  return has_requested_shape(config.plan, request) ? std::optional(config) : std::nullopt;
}

AttentionConfig forward_config(const FlashNormAttentionArguments& arguments,
                               const DeviceFacts& device, const char* reason) {
  const AttentionInputs& inputs = arguments.inputs;
  const AttentionNorms& norms = arguments.norms;
  require_countable(inputs);
  AttentionConfig config{.by_query = portable_grid(PortablePass::kForward, inputs, device)};
  if (norms.pre_norm || norms.post_norm) {
    const std::optional<PortableGrid> fused = grid_with_norms(inputs, device);
    config.by_query = fused.value_or(config.by_query);
    config.has_norms_apart = !fused;
    reason = fused ? reason
                   : "the portable kernel has too few tokens for so many heads or keys, so the "
                     "norms run as streaming kernels";
  } else if (needs_whole_rows(arguments)) {
    config.has_norms_apart = config.by_query.splits > 1;
  }
  return with_portable_plan(config, inputs, reason);
}

AttentionConfig backward_config(const FlashNormAttentionBackwardArguments& arguments,
                                const DeviceFacts& device, const DeviceFacts& actual_device,
                                const char* reason) {
  const AttentionInputs& inputs = arguments.inputs;
  require_countable(inputs);
  AttentionConfig config{.by_query = portable_grid(PortablePass::kQueryGradients, inputs, device),
                         .by_key = portable_grid(PortablePass::kKeyGradients, inputs, device)};
  config.splits_bytes =
      std::max(parts_bytes(config.by_query.splits, inputs.q),
               config.by_key.shape.results() * parts_bytes(config.by_key.splits, inputs.k));
  config.plan = portable_plan(config.by_key, Operation::kAttentionBackward, reason);
  config.plan.workspace_bytes =
      lay_out(config, nullptr).bytes +
      long_backward_plan(arguments, GradN::kWhole, actual_device, nullptr).workspace_bytes;
  return config;
}

}  // namespace

std::optional<AttentionConfig> portable_config(const FlashNormAttentionArguments& arguments,
                                               const DeviceFacts& device) {
  if (const std::optional<AttentionConfig> config = decode_config(arguments, device)) {
    return config;
  }
  const char* reason = why_portable(arguments.inputs, arguments.request, device);
  return reason != nullptr ? std::optional(forward_config(arguments, device, reason))
                           : std::nullopt;
}

std::optional<AttentionConfig> portable_config(const FlashNormAttentionBackwardArguments& arguments,
                                               const DeviceFacts& device,
                                               const DeviceFacts& actual_device) {
  const char* reason = why_portable(arguments.inputs, arguments.request, device);
  return reason != nullptr
             ? std::optional(backward_config(arguments, device, actual_device, reason))
             : std::nullopt;
}

}  // namespace freenorm::detail
