// Lays out the attention kernels. The planner is pure, and needs no GPU.
#pragma once

#include "attention/long_keys/work_tile_list.h"
#include "attention/short_keys/schedule.h"
#include "freenorm/attention_backward.h"
#include "host/runtime/device_facts.h"
#include "norm/mailbox.h"

namespace freenorm::detail {

// The workspace holds any mailboxes, and then the long-KV forward kernel's queue, or the short-KV
// backward kernel's parts of each wanted gradient. For the rest, see LongBackwardPlan.
struct AttentionConfig {
  // The schedule of a short-KV kernel. It has no peer groups if nothing is written.
  AttentionSchedule schedule = {};
  Transport transport = Transport::kNone;
  Plan plan = {};
  std::size_t mailbox_bytes = 0;
  // key_parts_bytes and parameter_parts_bytes are each the size for one gradient.
  std::size_t key_parts_bytes = 0;
  std::size_t parameter_parts_bytes = 0;
  WorkTileList work_tiles = {};  // The work of a long-KV kernel.
  std::size_t queue_bytes = 0;
};

Sequences queries_of(const AttentionInputs& inputs);
Sequences keys_of(const AttentionInputs& inputs);
WorkTileList backward_work_tiles(const AttentionInputs& inputs);

// Throws kUnsupported if no kernel can take the call.
AttentionConfig attention_config(const FlashNormAttentionArguments& arguments,
                                 const DeviceFacts& device);
AttentionConfig attention_config(const FlashNormAttentionBackwardArguments& arguments,
                                 const DeviceFacts& device);

}  // namespace freenorm::detail
