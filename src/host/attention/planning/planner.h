// Lays out the attention kernels. The planner is pure, and needs no GPU.
#pragma once

#include "attention/long_keys/splits.h"
#include "attention/short_keys/schedule.h"
#include "attention/work_tile_list.h"
#include "freenorm/attention_backward.h"
#include "host/attention/planning/portable_planner.h"
#include "host/runtime/device_facts.h"
#include "norm/mailbox.h"
#include "scheduler/work_queues.h"

namespace freenorm::detail {

inline constexpr AttentionNorms kNothingAround{.pre_norm = std::nullopt,
                                               .post_norm = std::nullopt,
                                               .inner_residual = false,
                                               .outer_residual = false};

struct AttentionConfig {
  // The schedule of a short-KV kernel. It has no peer groups if nothing is written.
  AttentionSchedule schedule = {};
  Transport transport = Transport::kNone;
  WorkQueues queues = {};
  Plan plan = {};
  std::size_t mailbox_bytes = 0;
  // key_parts_bytes and parameter_parts_bytes are each the size for one gradient.
  std::size_t key_parts_bytes = 0;
  std::size_t parameter_parts_bytes = 0;
  // The work of a long-KV kernel.
  WorkTileList work_tiles = {};
  LongSplits splits = {};
  // If set, the forward kernel is planned as a plain GDPA. See norms_apart.h.
  bool has_norms_apart = false;
  // The portable kernels that own queries and keys.
  PortableGrid by_query = {};
  PortableGrid by_key = {};
  std::size_t splits_bytes = 0;  // The room for the parts of any one launch.

  [[nodiscard]] bool is_portable() const { return plan.path == Path::kPortable; }
};

// The layout of the workspace for the short-KV backward kernel, and for the others. The
// temporaries of a LongBackwardPlan, or of norms that run apart, are the `rest`.
struct AttentionWorkspace {
  void* mailboxes;
  void* queues;
  void* splits;
  void* rest;
  std::size_t bytes;
};

struct ShortBackwardWorkspace {
  AttentionWorkspace common;
  // Each gradient that is wanted has room for its partial sums.
  float* grad_pre_norm_weight;
  float* grad_pre_norm_bias;
  float* grad_post_norm_weight;
  float* grad_k;
  float* grad_v;
  std::size_t bytes;
};

AttentionWorkspace lay_out(const AttentionConfig& config, void* workspace);
ShortBackwardWorkspace lay_out(const FlashNormAttentionBackwardArguments& arguments,
                               const AttentionConfig& config, void* workspace);

Sequences queries_of(const AttentionInputs& inputs);
Sequences keys_of(const AttentionInputs& inputs);
WorkTileList forward_work_tiles(const AttentionInputs& inputs);  // Each head has its own.
WorkTileList backward_work_tiles(const AttentionInputs& inputs);

// Throws kUnsupported if no kernel can take the call.
AttentionConfig attention_config(const FlashNormAttentionArguments& arguments,
                                 const DeviceFacts& device);
AttentionConfig attention_config(const FlashNormAttentionBackwardArguments& arguments,
                                 const DeviceFacts& device);

}  // namespace freenorm::detail
