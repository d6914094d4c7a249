// What the attention kernels take, and how many teams work in what way.
#include "host/attention_planner.h"

#include <algorithm>

#include "attention/attention_shape.h"
#include "device/layout.h"
#include "host/errors.h"
#include "host/planning.h"
#include "host/workspace.h"

namespace freenorm::detail {
namespace {

// Measured on an H200.
struct PassCosts {
  int gap;                 // What starting a sequence costs, in rows.
  double global_slowdown;  // Of each team, if it exchanges through global memory.
};

constexpr PassCosts kForward{64, 1.05};
constexpr PassCosts kSavingForward{64, 1.2};  // Its messages queue behind twice the stores.
constexpr PassCosts kBackward{96, 1.05};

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
  const ConstHeads& k = inputs.k;
  require_supported(device.is_hopper(), "the attention kernel needs a Hopper GPU");
  require_supported(k.head_size == kHeadSize, "the head size is ", k.head_size,
                    "; the attention kernel needs ", kHeadSize);
  require_supported(1 <= k.tokens && k.tokens <= kMaxKeys, "there are ", k.tokens,
                    " keys; the attention kernel needs 1 to ", kMaxKeys);
  require_supported(1 <= k.heads && k.heads <= kMaxHeads, "there are ", k.heads,
                    " heads; the attention kernel needs 1 to ", kMaxHeads);
  require_readable("q", std::optional(inputs.q));
  require_readable("k", std::optional(k));
  require_readable("v", std::optional(inputs.v));
}

Sequences sequences_of(const AttentionInputs& inputs) {
  const std::optional<Offsets>& offsets = inputs.q_offsets;
  return {.offsets = offsets ? offsets->data : nullptr,
          .has_wide_offsets = offsets && offsets->type == IndexType::kInt64,
          .count = static_cast<int>(inputs.k.batch),
          .rows = static_cast<int>(inputs.q.tokens)};
}

// No more can have a tile, or a tile's worth of padding.
std::int64_t most_teams(const AttentionInputs& inputs) {
  const ConstHeads& q = inputs.q;
  const std::int64_t tiles = q.batch * ceil_div<std::int64_t>(q.tokens, kTileRows);
  return inputs.q_offsets ? std::min(tiles + inputs.k.batch, q.tokens) : tiles;
}

AttentionConfig choose_teams(const AttentionInputs& inputs, const AttentionNorms& norms,
                             const PlanRequest& request, PassCosts costs,
                             const DeviceFacts& actual_device) {
  const DeviceFacts device = as_requested(actual_device, request);
  require_kernel(inputs, device);
  const auto heads = static_cast<int>(inputs.q.heads);

  Contest<AttentionConfig> contest(request);
  const auto enter = [&](Path path, Transport transport, int resident_teams, double slowdown) {
    if (resident_teams == 0) {
      return;
    }
    const auto teams = static_cast<int>(std::min<std::int64_t>(resident_teams, most_teams(inputs)));
    const std::int64_t mailboxes = transport == Transport::kGlobal ? teams * heads : 0;
    const Plan plan{.path = path,
                    .tile_rows = kTileRows,
                    .tile_columns = kHeadSize,
                    .cluster_size = transport == Transport::kCluster ? heads : 1,
                    .ctas = teams * heads,
                    .workspace_bytes = padded(mailboxes * mailbox_bytes(kAttentionMailboxRows)),
                    .reason = request.path == Path::kFastest ? "the kernel takes this shape"
                                                             : "it was requested",
                    .operation = Operation::kAttention};
    contest.enter({{sequences_of(inputs), teams, costs.gap}, transport, plan, plan.workspace_bytes},
                  plan, slowdown / std::max(teams, 1));
  };
  if (heads == 1 || !(norms.pre_norm || norms.post_norm)) {
    enter(Path::kOneTile, Transport::kNone, std::max(device.sm_count / heads, 1), 1);
  } else {
    enter(Path::kCluster, Transport::kCluster, device.resident_clusters[heads], 1);
    enter(Path::kGlobal, Transport::kGlobal,
          device.launches_cooperatively ? device.sm_count / heads : 0, costs.global_slowdown);
  }
  const auto& winner = contest.winner();
  if (!winner) {
    fail(StatusCode::kUnsupported, "no attention kernel for ", heads, " heads on ", device.sm_count,
         " SMs matches the request");
  }
  return winner->config;
}

}  // namespace

AttentionConfig attention_config(const FlashNormAttentionArguments& arguments,
                                 const DeviceFacts& device) {
  const AttentionConfig config =
      choose_teams(arguments.inputs, arguments.norms, arguments.request,
                   arguments.normalized ? kSavingForward : kForward, device);
  require_readable("output", std::optional(arguments.output));
  require_readable("normalized", arguments.normalized);
  return config;
}

AttentionConfig attention_config(const FlashNormAttentionBackwardArguments& arguments,
                                 const DeviceFacts& device) {
  const auto& [grad_q, grad_k, grad_v] = arguments.gradients;
  AttentionConfig config =
      choose_teams(arguments.inputs, arguments.norms, arguments.request, kBackward, device);
  require_readable("grad_output", std::optional(arguments.grad_output));
  require_readable("normalized", arguments.normalized);
  require_readable("gradients.q", grad_q);
  require_readable("gradients.k", grad_k);
  require_readable("gradients.v", grad_v);

  const std::int64_t bytes_per_cta_float =
      std::int64_t{config.plan.ctas} * std::int64_t{sizeof(float)};
  config.key_parts_bytes = padded(bytes_per_cta_float * kKeyPartsPerCta * kKeyPartElements);
  config.parameter_parts_bytes = padded(bytes_per_cta_float * kWarpsPerGroup * kHeadSize);
  const auto count = [](const auto&... gradients) { return ((gradients ? 1U : 0U) + ...); };
  config.plan.workspace_bytes +=
      config.key_parts_bytes * count(grad_k, grad_v) +
      config.parameter_parts_bytes * count(arguments.grad_pre_norm_weight,
                                           arguments.grad_pre_norm_bias,
                                           arguments.grad_post_norm_weight);
  config.plan.operation = Operation::kAttentionBackward;
  return config;
}

}  // namespace freenorm::detail
