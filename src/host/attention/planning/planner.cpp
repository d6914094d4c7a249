// Chooses the attention kernel, its peer groups and their transport.
#include "host/attention/planning/planner.h"

#include <algorithm>
#include <cmath>

#include "attention/short_keys/shape.h"
#include "device/layout.h"
#include "host/attention/planning/long_backward_plan.h"
#include "host/attention/planning/portable_config.h"
#include "host/attention/planning/requirements.h"
#include "host/attention/planning/split_planner.h"
#include "host/attention/split_results.h"
#include "host/planner/planning.h"
#include "host/runtime/workspace.h"

namespace freenorm::detail {
namespace {

// One of the kernels with peer groups, and its costs as measured on an H200.
struct KernelTraits {
  int gap;                 // What starting a sequence costs, in rows.
  double global_slowdown;  // The factor by which an exchange through global memory slows a group.
  int fewest_rows_per_cut = 0;  // In a stretch, so that the cut which starts it costs little.
  int most_stretches = 0;       // For each peer group.
  bool is_long = false;
};

constexpr KernelTraits kForward{
    .gap = 64, .global_slowdown = 1.05, .fewest_rows_per_cut = 1024, .most_stretches = 16};
// When the forward pass saves `normalized`, its messages queue behind twice the stores.
constexpr KernelTraits kSavingForward{
    .gap = 64, .global_slowdown = 1.2, .fewest_rows_per_cut = 1024, .most_stretches = 16};
// Going backward, each cut leaves two parts of dk and of dv in fp32.
constexpr KernelTraits kBackward{
    .gap = 96, .global_slowdown = 1.05, .fewest_rows_per_cut = 4096, .most_stretches = 4};
constexpr KernelTraits kLongForward{.gap = 0, .global_slowdown = 1.02, .is_long = true};

// The short-KV kernels keep K and V in place, which is faster wherever it is possible.
bool takes_short_keys(const AttentionInputs& inputs, const PlanRequest& request, int kv_blocks) {
  const ConstHeads& k = inputs.k;
  const bool fits = k.head_size == kHeadSize && 1 <= k.tokens &&
                    k.tokens <= std::int64_t{kv_blocks} * kKvBlockKeys &&
                    k.heads == inputs.q.heads && k.heads <= kMaxHeads && !inputs.k_offsets &&
                    !inputs.softmax && !inputs.mask && inputs.dropout.rate == 0 &&
                    inputs.window.left == Window::kUnbounded &&
                    inputs.window.right == Window::kUnbounded;
  return fits && request.tile_rows != kWorkTileRows;
}

bool takes_short_backward(const AttentionInputs& inputs, const PlanRequest& request) {
  return takes_short_keys(inputs, request, most_backward_kv_blocks(inputs.q.dtype));
}

Sequences sequences_of(const ConstHeads& view, const std::optional<Offsets>& offsets) {
  // A plan's offsets may be null, and kUnread then keeps the sequences varlen.
  static constexpr std::int64_t kUnread = 0;
  const void* stand_in = offsets ? &kUnread : nullptr;
  return {.offsets = offsets && offsets->data != nullptr ? offsets->data : stand_in,
          .has_int64_offsets = offsets && offsets->type == IndexType::kInt64,
          .count = static_cast<int>(offsets ? offsets->size - 1 : view.batch),
          .rows = static_cast<int>(view.tokens)};
}

// An upper bound on the tiles in one head, including tiles of padding.
std::int64_t most_tiles(const AttentionInputs& inputs, int tile_rows) {
  const ConstHeads& q = inputs.q;
  const std::int64_t tiles = q.batch * ceil_div<std::int64_t>(q.tokens, tile_rows);
  return inputs.q_offsets ? std::min(tiles + inputs.q_offsets->size - 1, q.tokens) : tiles;
}

const char* reason_for(const AttentionInputs& inputs, const AttentionNorms& norms,
                       const PlanRequest& request) {
  if (request.path != Path::kFastest) {
    return "it was requested";
  }
  return (norms.pre_norm || norms.post_norm) && !takes_short_backward(inputs, request)
             ? "the kernel takes this shape; the backward pass runs the norms as streaming kernels"
             : "the kernel takes this shape";
}

// Divides each peer group's share into units. Where it has enough sequences, none need be cut.
AttentionSchedule schedule_for(const AttentionInputs& inputs, int peer_groups,
                               KernelTraits kernel) {
  constexpr int kMostUnits = 16;
  constexpr int kFewestRowsPerUnit = 1024;
  constexpr double kRowsForOneUnit = 192;
  AttentionSchedule schedule{queries_of(inputs), peer_groups, kernel.gap};
  if (peer_groups > 1 && !kernel.is_long) {
    const auto rows = static_cast<int>(inputs.q.batch * inputs.q.tokens / peer_groups);
    // Each unit costs a claim. Beside another kernel, about one unit's time is lost. So the best
    // number grows as the root of the rows.
    const auto best = static_cast<int>(std::sqrt(rows / kRowsForOneUnit));
    const int units = std::clamp(std::min(best, rows / kFewestRowsPerUnit), 1, kMostUnits);
    const int sequences = std::clamp(schedule.sequences.count / peer_groups, 1, units);
    schedule.stretches_per_group = std::clamp(
        std::min(units / sequences, rows / kernel.fewest_rows_per_cut), 1, kernel.most_stretches);
    schedule.slices_per_stretch = ceil_div(sequences, schedule.stretches_per_group);
  }
  return schedule;
}

// Heads that exchange nothing are not peers to the scheduler. Each CTA then keeps to its own head.
WorkQueues short_queues(const AttentionConfig& config, int heads) {
  const int group_size = config.transport == Transport::kNone ? 1 : heads;
  return {.groups = config.plan.ctas / group_size,
          .group_size = group_size,
          .cluster_size = config.plan.cluster_size,
          .kinds = heads / group_size,
          .has_claims = config.schedule.units() > 1};
}

WorkQueues long_queues(const AttentionConfig& config, int group_size, bool keeps_order) {
  const int groups = config.plan.ctas / group_size;
  const bool is_shared =
      keeps_order || config.work_tiles.capacity() * config.splits.count() > groups;
  return {.groups = groups,
          .group_size = group_size,
          .cluster_size = config.plan.cluster_size,
          .is_shared = is_shared,
          .has_claims = is_shared};
}

// Serves every kernel but the long-KV backward. In the long-KV forward, heads form a peer group
// only if they exchange statistics. Fails if they are too many, or if the request cannot be met.
std::optional<AttentionConfig> choose_peer_groups(const AttentionInputs& inputs,
                                                  const AttentionNorms& norms,
                                                  const PlanRequest& request, KernelTraits kernel,
                                                  const DeviceFacts& device,
                                                  LongSplits splits = {}) {
  const bool is_long = kernel.is_long;
  const auto heads = static_cast<int>(inputs.q.heads);
  const bool exchanges = heads > 1 && (norms.pre_norm || norms.post_norm);
  const int peer_count = is_long && !exchanges ? 1 : heads;
  const int tile_rows = is_long ? kWorkTileRows : kTileRows;
  const int mailbox_rows = kForwardMessages * (is_long ? kWorkTileRows : kShortRows);

  BestCandidate<AttentionConfig> best(request);
  const auto consider = [&](Path path, Transport transport, int resident_groups, double slowdown) {
    if (resident_groups == 0) {
      return;
    }
    const auto peer_groups = static_cast<int>(std::min<std::int64_t>(
        resident_groups, most_tiles(inputs, tile_rows) * heads / peer_count * splits.count()));
    const std::int64_t mailboxes = transport == Transport::kGlobal ? peer_groups * heads : 0;
    const Plan plan{.path = path,
                    .tile_rows = tile_rows,
                    .tile_columns = padded_head_size(inputs.q.head_size),
                    .cluster_size = transport == Transport::kCluster ? heads : 1,
                    .ctas = peer_groups * peer_count,
                    .operation = Operation::kAttention,
                    .has_long_keys = is_long,
                    .splits = splits.count()};
    const AttentionConfig config{.schedule = schedule_for(inputs, peer_groups, kernel),
                                 .transport = transport,
                                 .plan = plan,
                                 .mailbox_bytes = padded(mailboxes * mailbox_bytes(mailbox_rows))};
    best.consider(config, plan, slowdown / std::max(peer_groups, 1));
  };
  if (exchanges) {
    consider(Path::kCluster, Transport::kCluster,
             heads <= kMaxClusterSize ? device.resident_clusters[heads] : 0, 1);
    consider(Path::kGlobal, Transport::kGlobal,
             heads <= device.most_peers ? device.sm_count / heads : 0, kernel.global_slowdown);
  } else {
    consider(Path::kOneTile, Transport::kNone, std::max(device.sm_count / peer_count, 1), 1);
  }
  const auto& winner = best.winner();
  if (!winner) {
    return std::nullopt;
  }
  AttentionConfig config = winner->config;
  if (is_long) {
    config.work_tiles = {queries_of(inputs), heads / peer_count};
    config.splits = splits;
    config.splits_bytes = parts_bytes(splits.count(), inputs.q, inputs.softmax);
  }
  config.queues = is_long ? long_queues(config, peer_count, false) : short_queues(config, heads);
  config.plan.reason = reason_for(inputs, norms, request);
  return config;
}

// Why Hopper's forward kernel cannot run the norms and the residuals itself, or null. Its peer
// groups may yet be too large.
const char* why_norms_apart(const FlashNormAttentionArguments& arguments, LongSplits splits) {
  const std::int64_t size = arguments.inputs.q.head_size;
  // The kernel's norms would count the zeros that pad a narrow head.
  if (size != padded_head_size(size) && (arguments.norms.pre_norm || arguments.norms.post_norm)) {
    return "the head size is not 64 or 128, so the norms run as streaming kernels";
  }
  return splits.count() > 1 && needs_whole_rows(arguments)
             ? "the keys are split among SMs, so the norms and the residuals run as streaming "
               "kernels"
             : nullptr;
}

AttentionConfig hopper_config(const FlashNormAttentionArguments& arguments,
                              const DeviceFacts& device) {
  const AttentionInputs& inputs = arguments.inputs;
  const bool is_long = !takes_short_keys(inputs, arguments.request, 1);
  if (is_long) {
    require_countable(inputs);
  }
  const bool is_open = leaves_the_path_open(arguments.request);
  const LongSplits splits = is_long && (is_open || !needs_whole_rows(arguments))
                                ? forward_splits(inputs, needs_whole_rows(arguments), device)
                                : LongSplits{};
  const KernelTraits& short_kernel = arguments.normalized ? kSavingForward : kForward;
  const auto choose = [&](const AttentionNorms& norms) {
    return choose_peer_groups(inputs, norms, arguments.request,
                              is_long ? kLongForward : short_kernel, device, splits);
  };
  const char* why_apart = why_norms_apart(arguments, splits);
  std::optional<AttentionConfig> config =
      why_apart != nullptr ? std::nullopt : choose(arguments.norms);
  if (!config && is_open) {
    config = choose(kNothingAround);
    if (config) {
      config->has_norms_apart = true;
      config->plan.reason = why_apart != nullptr
                                ? why_apart
                                : "the heads need more than a quarter of the SMs, so the norms run "
                                  "as streaming kernels";
    }
  }
  if (!config) {
    refuse(inputs, device);
  }
  config->plan.workspace_bytes = lay_out(*config, nullptr).bytes;
  return *config;
}

AttentionConfig short_backward_config(const FlashNormAttentionBackwardArguments& arguments,
                                      AttentionConfig config) {
  const std::int64_t bytes_per_head_float = arguments.inputs.q.heads * std::int64_t{sizeof(float)};
  config.key_parts_bytes = padded(bytes_per_head_float * config.schedule.stretches() *
                                  kKeyPartsPerHead * key_part_elements(arguments.inputs.k.tokens));
  config.parameter_parts_bytes =
      padded(bytes_per_head_float * config.schedule.slices() * kWarpsPerGroup * kHeadSize);
  config.plan.workspace_bytes = lay_out(arguments, config, nullptr).bytes;
  config.plan.operation = Operation::kAttentionBackward;
  return config;
}

// The long-KV backward kernel exchanges nothing, so it can follow a forward pass that was asked for
// any transport.
AttentionConfig long_backward_config(const FlashNormAttentionBackwardArguments& arguments,
                                     const DeviceFacts& device, const DeviceFacts& actual_device) {
  require_countable(arguments.inputs);
  const LongSplits splits = backward_splits(arguments.inputs, device);
  Plan plan{.path = Path::kOneTile,
            .tile_rows = kWorkTileRows,
            .tile_columns = padded_head_size(arguments.inputs.q.head_size),
            .cluster_size = 1,
            .ctas = device.sm_count,
            .workspace_bytes = long_backward_plan(arguments, GradN::kSummed, actual_device, nullptr,
                                                  splits.count())
                                   .workspace_bytes,
            .operation = Operation::kAttentionBackward,
            .has_long_keys = true,
            .splits = splits.count()};
  plan.reason = reason_for(arguments.inputs, arguments.norms, arguments.request);
  PlanRequest request = arguments.request;
  request.cluster_size = 0;
  if (request.path > Path::kGlobal || !has_requested_shape(plan, request)) {
    refuse(arguments.inputs, device);
  }
  const int results = (arguments.gradients.k ? 1 : 0) + (arguments.gradients.v ? 1 : 0);
  AttentionConfig config{.plan = plan,
                         .work_tiles = backward_work_tiles(arguments.inputs),
                         .splits = splits,
                         .splits_bytes = results * parts_bytes(splits.count(), arguments.inputs.k)};
  config.queues = long_queues(config, 1, arguments.deterministic);
  config.plan.workspace_bytes += lay_out(config, nullptr).bytes;
  return config;
}

}  // namespace

AttentionWorkspace lay_out(const AttentionConfig& config, void* workspace) {
  WorkspaceAllocator parts(workspace);
  return {.mailboxes = parts.allocate(config.mailbox_bytes),
          .queues = parts.allocate_for(config.queues),
          .splits = parts.allocate(config.splits_bytes),
          .rest = parts.allocate(0),
          .bytes = parts.used()};
}

ShortBackwardWorkspace lay_out(const FlashNormAttentionBackwardArguments& arguments,
                               const AttentionConfig& config, void* workspace) {
  const AttentionWorkspace common = lay_out(config, workspace);
  WorkspaceAllocator parts(common.rest);
  const std::size_t parameter_bytes = config.parameter_parts_bytes;
  return {
      .common = common,
      .grad_pre_norm_weight = parts.allocate_for(arguments.grad_pre_norm_weight, parameter_bytes),
      .grad_pre_norm_bias = parts.allocate_for(arguments.grad_pre_norm_bias, parameter_bytes),
      .grad_post_norm_weight = parts.allocate_for(arguments.grad_post_norm_weight, parameter_bytes),
      .grad_k = parts.allocate_for(arguments.gradients.k, config.key_parts_bytes),
      .grad_v = parts.allocate_for(arguments.gradients.v, config.key_parts_bytes),
      .bytes = common.bytes + parts.used()};
}

Sequences queries_of(const AttentionInputs& inputs) {
  return sequences_of(inputs.q, inputs.q_offsets);
}

Sequences keys_of(const AttentionInputs& inputs) {
  return sequences_of(inputs.k, inputs.k_offsets);
}

WorkTileList forward_work_tiles(const AttentionInputs& inputs) {
  return {queries_of(inputs), static_cast<int>(inputs.q.heads)};
}

WorkTileList backward_work_tiles(const AttentionInputs& inputs) {
  return {keys_of(inputs), static_cast<int>(inputs.k.heads)};
}

AttentionConfig attention_config(const FlashNormAttentionArguments& arguments,
                                 const DeviceFacts& device) {
  const DeviceFacts seen = as_requested(device, arguments.request);
  require_kernel(arguments, seen);
  const std::optional<AttentionConfig> portable = portable_config(arguments, seen);
  return portable ? *portable : hopper_config(arguments, seen);
}

AttentionConfig attention_config(const FlashNormAttentionBackwardArguments& arguments,
                                 const DeviceFacts& device) {
  const DeviceFacts seen = as_requested(device, arguments.request);
  require_kernel(arguments, seen);
  if (const std::optional<AttentionConfig> portable = portable_config(arguments, seen, device)) {
    return *portable;
  }
  if (takes_short_backward(arguments.inputs, arguments.request)) {
    if (const auto config = choose_peer_groups(arguments.inputs, arguments.norms, arguments.request,
                                               kBackward, seen)) {
      return short_backward_config(arguments, *config);
    }
    if (!leaves_the_path_open(arguments.request)) {
      refuse(arguments.inputs, seen);
    }
  }
  return long_backward_config(arguments, seen, device);
}

}  // namespace freenorm::detail
