// Checks what the attention kernels need, and chooses the kernel, its peer groups and their
// transport.
#include "host/attention/planner.h"

#include <algorithm>

#include "attention/short_keys/shape.h"
#include "device/layout.h"
#include "host/attention/long_backward_plan.h"
#include "host/planner/planning.h"
#include "host/runtime/errors.h"
#include "host/runtime/workspace.h"

namespace freenorm::detail {
namespace {

// One of the kernels with peer groups, and its costs as measured on an H200.
struct KernelTraits {
  int gap;                 // What starting a sequence costs, in rows.
  double global_slowdown;  // The factor by which an exchange through global memory slows a group.
  bool is_long = false;
};

constexpr KernelTraits kForward{.gap = 64, .global_slowdown = 1.05};
// When the forward pass saves `normalized`, its messages queue behind twice the stores.
constexpr KernelTraits kSavingForward{.gap = 64, .global_slowdown = 1.2};
constexpr KernelTraits kBackward{.gap = 96, .global_slowdown = 1.05};
constexpr KernelTraits kLongForward{.gap = 0, .global_slowdown = 1.02, .is_long = true};

template <class... Parts>
void require_supported(bool condition, const Parts&... parts) {
  if (!condition) {
    fail(StatusCode::kUnsupported, parts...);
  }
}

template <class View>
void require_readable(const char* name, const std::optional<View>& view) {
  require_supported(!view || suits_tensor_map(*view), name,
                    " is misaligned or too spread out; the attention kernel needs an address and "
                    "strides that are multiples of 16 bytes, and strides below 2^40");
}

void require_kernel(const AttentionInputs& inputs, const DeviceFacts& device) {
  const ConstHeads& q = inputs.q;
  require_supported(device.is_hopper(), "the attention kernel needs a Hopper GPU");
  require_supported(device.is_built(q.dtype), kDTypeLeftOut);
  require_supported(std::ranges::count(kHeadSizes, q.head_size) > 0, "the head size is ",
                    q.head_size, "; the attention kernel needs 64 or 128");
  require_supported(q.heads > 0, "there are 0 heads; the attention kernel needs at least 1");
  require_readable("q", std::optional(q));
  require_readable("k", std::optional(inputs.k));
  require_readable("v", std::optional(inputs.v));
}

// Checks the limits that let the long-KV kernels count in 32 bits.
void require_countable(const char* name, const ConstHeads& view, const Sequences& sequences) {
  require_supported(view.tokens <= kMaxLength, name, " has ", view.tokens,
                    " tokens in a row; the long-KV kernel takes at most ", kMaxLength);
  const std::int64_t tokens = std::max<std::int64_t>(view.batch * view.tokens, view.head_size);
  require_supported((tokens + sequences.count) * view.heads <= kMaxExtent, name,
                    " has too many tokens and sequences; counted once for each head, the long-KV "
                    "kernel takes at most ",
                    kMaxExtent);
}

// The short-KV kernels keep K and V in place, which is faster wherever it is possible.
bool takes_short_keys(const AttentionInputs& inputs, const PlanRequest& request) {
  const ConstHeads& k = inputs.k;
  const bool fits = k.head_size == kHeadSize && 1 <= k.tokens && k.tokens <= kMaxKeys &&
                    k.heads == inputs.q.heads && k.heads <= kMaxHeads && !inputs.k_offsets &&
                    !inputs.softmax && inputs.window.left == Window::kUnbounded &&
                    inputs.window.right == Window::kUnbounded;
  if (fits && request.tile_rows != kWorkTileRows) {
    return true;
  }
  require_countable("q", inputs.q, queries_of(inputs));
  require_countable("k", k, keys_of(inputs));
  return false;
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

[[noreturn]] void refuse(const AttentionInputs& inputs, const DeviceFacts& device) {
  fail(StatusCode::kUnsupported, "no attention kernel for ", inputs.q.heads, " heads on ",
       device.sm_count, " SMs matches the request");
}

const char* reason_for(const Plan& plan, const PlanRequest& request, const AttentionNorms& norms) {
  if (request.path != Path::kFastest) {
    return "it was requested";
  }
  return plan.has_long_keys && (norms.pre_norm || norms.post_norm)
             ? "the kernel takes this shape; the backward pass runs the norms as streaming kernels"
             : "the kernel takes this shape";
}

// Serves every kernel but the long-KV backward. In the long-KV forward, heads form a peer group
// only if they exchange statistics.
AttentionConfig choose_peer_groups(const AttentionInputs& inputs, const AttentionNorms& norms,
                                   const PlanRequest& request, KernelTraits kernel,
                                   const DeviceFacts& device) {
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
        resident_groups, most_tiles(inputs, tile_rows) * heads / peer_count));
    const std::int64_t mailboxes = transport == Transport::kGlobal ? peer_groups * heads : 0;
    const Plan plan{.path = path,
                    .tile_rows = tile_rows,
                    .tile_columns = static_cast<int>(inputs.q.head_size),
                    .cluster_size = transport == Transport::kCluster ? heads : 1,
                    .ctas = peer_groups * peer_count,
                    .operation = Operation::kAttention,
                    .has_long_keys = is_long};
    const AttentionConfig config{.schedule = {queries_of(inputs), peer_groups, kernel.gap},
                                 .transport = transport,
                                 .plan = plan,
                                 .mailbox_bytes = padded(mailboxes * mailbox_bytes(mailbox_rows))};
    best.consider(config, plan, slowdown / std::max(peer_groups, 1));
  };
  if (exchanges) {
    consider(Path::kCluster, Transport::kCluster,
             heads <= kMaxClusterSize ? device.resident_clusters[heads] : 0, 1);
    consider(Path::kGlobal, Transport::kGlobal,
             device.launches_cooperatively ? device.sm_count / heads : 0, kernel.global_slowdown);
  } else {
    consider(Path::kOneTile, Transport::kNone, std::max(device.sm_count / peer_count, 1), 1);
  }
  const auto& winner = best.winner();
  if (!winner) {
    refuse(inputs, device);
  }
  AttentionConfig config = winner->config;
  config.plan.reason = reason_for(config.plan, request, norms);
  return config;
}

// Adds the work tiles and the memory of DynamicTileScheduler.
void add_queue(AttentionConfig& config, const AttentionInputs& inputs) {
  const bool has_peers = config.transport != Transport::kNone;
  config.work_tiles = {queries_of(inputs), has_peers ? 1 : static_cast<int>(inputs.q.heads)};
  const std::int64_t relays =
      has_peers ? config.schedule.peer_groups + config.work_tiles.capacity() : 0;
  config.queue_bytes = padded((1 + relays) * std::int64_t{sizeof(int)});
}

AttentionConfig short_backward_config(const FlashNormAttentionBackwardArguments& arguments,
                                      const DeviceFacts& device) {
  AttentionConfig config =
      choose_peer_groups(arguments.inputs, arguments.norms, arguments.request, kBackward, device);
  const std::int64_t bytes_per_cta_float =
      std::int64_t{config.plan.ctas} * std::int64_t{sizeof(float)};
  config.key_parts_bytes = padded(bytes_per_cta_float * kKeyPartsPerCta * kKeyPartElements);
  config.parameter_parts_bytes = padded(bytes_per_cta_float * kWarpsPerGroup * kHeadSize);
  config.plan.workspace_bytes = lay_out(arguments, config, nullptr).bytes;
  config.plan.operation = Operation::kAttentionBackward;
  return config;
}

// The long-KV backward kernel exchanges nothing, so it can follow a forward pass that was asked for
// any transport.
AttentionConfig long_backward_config(const FlashNormAttentionBackwardArguments& arguments,
                                     const DeviceFacts& device, const DeviceFacts& actual_device) {
  Plan plan{
      .path = Path::kOneTile,
      .tile_rows = kWorkTileRows,
      .tile_columns = static_cast<int>(arguments.inputs.q.head_size),
      .cluster_size = 1,
      .ctas = device.sm_count,
      .workspace_bytes = long_backward_plan(arguments, actual_device, nullptr).workspace_bytes,
      .operation = Operation::kAttentionBackward,
      .has_long_keys = true};
  plan.reason = reason_for(plan, arguments.request, arguments.norms);
  PlanRequest request = arguments.request;
  request.cluster_size = 0;
  if (request.path > Path::kGlobal || !has_requested_shape(plan, request)) {
    refuse(arguments.inputs, device);
  }
  return {.plan = plan, .work_tiles = backward_work_tiles(arguments.inputs)};
}

}  // namespace

AttentionWorkspace lay_out(const AttentionConfig& config, void* workspace) {
  WorkspaceAllocator parts(workspace);
  return {.mailboxes = parts.allocate(config.mailbox_bytes),
          .queue = parts.allocate<int>(config.queue_bytes),
          .bytes = parts.used()};
}

ShortBackwardWorkspace lay_out(const FlashNormAttentionBackwardArguments& arguments,
                               const AttentionConfig& config, void* workspace) {
  WorkspaceAllocator parts(workspace);
  const std::size_t parameter_bytes = config.parameter_parts_bytes;
  return {
      .mailboxes = parts.allocate(config.mailbox_bytes),
      .grad_pre_norm_weight = parts.allocate_for(arguments.grad_pre_norm_weight, parameter_bytes),
      .grad_pre_norm_bias = parts.allocate_for(arguments.grad_pre_norm_bias, parameter_bytes),
      .grad_post_norm_weight = parts.allocate_for(arguments.grad_post_norm_weight, parameter_bytes),
      .grad_k = parts.allocate_for(arguments.gradients.k, config.key_parts_bytes),
      .grad_v = parts.allocate_for(arguments.gradients.v, config.key_parts_bytes),
      .bytes = parts.used()};
}

Sequences queries_of(const AttentionInputs& inputs) {
  return sequences_of(inputs.q, inputs.q_offsets);
}

Sequences keys_of(const AttentionInputs& inputs) {
  return sequences_of(inputs.k, inputs.k_offsets);
}

WorkTileList backward_work_tiles(const AttentionInputs& inputs) {
  return {keys_of(inputs), static_cast<int>(inputs.k.heads)};
}

AttentionConfig attention_config(const FlashNormAttentionArguments& arguments,
                                 const DeviceFacts& device) {
  const DeviceFacts seen = as_requested(device, arguments.request);
  require_kernel(arguments.inputs, seen);
  require_readable("output", std::optional(arguments.output));
  require_readable("normalized", arguments.normalized);
  require_readable("attended", arguments.attended);
  const bool is_long = !takes_short_keys(arguments.inputs, arguments.request);
  const KernelTraits& short_kernel = arguments.normalized ? kSavingForward : kForward;
  AttentionConfig config = choose_peer_groups(arguments.inputs, arguments.norms, arguments.request,
                                              is_long ? kLongForward : short_kernel, seen);
  if (is_long) {
    add_queue(config, arguments.inputs);
  }
  config.plan.workspace_bytes = lay_out(config, nullptr).bytes;
  return config;
}

AttentionConfig attention_config(const FlashNormAttentionBackwardArguments& arguments,
                                 const DeviceFacts& device) {
  const DeviceFacts seen = as_requested(device, arguments.request);
  require_kernel(arguments.inputs, seen);
  require_readable("grad_output", std::optional(arguments.grad_output));
  require_readable("normalized", arguments.normalized);
  require_readable("attended", arguments.attended);
  require_readable("gradients.q", arguments.gradients.q);
  require_readable("gradients.k", arguments.gradients.k);
  require_readable("gradients.v", arguments.gradients.v);
  return takes_short_keys(arguments.inputs, arguments.request)
             ? short_backward_config(arguments, seen)
             : long_backward_config(arguments, seen, device);
}

}  // namespace freenorm::detail
