// Lays out the attention kernels. Pure, with no GPU involved.
#pragma once

#include "attention/schedule.h"
#include "freenorm/attention_backward.h"
#include "host/device_facts.h"
#include "norm/mailbox.h"

namespace freenorm::detail {

// A team has one CTA for each head. The workspace holds any mailboxes, and then in a backward pass
// the parts of each wanted gradient of K or V, and of a parameter.
struct AttentionConfig {
  AttentionSchedule schedule = {};  // With no teams if there is nothing to write.
  Transport transport = Transport::kNone;
  Plan plan = {};
  std::size_t mailbox_bytes = 0;
  std::size_t key_parts_bytes = 0;  // This and the next are for one gradient.
  std::size_t parameter_parts_bytes = 0;
};

// Throws kUnsupported if the kernel cannot take the call.
AttentionConfig attention_config(const FlashNormAttentionArguments& arguments,
                                 const DeviceFacts& device);
AttentionConfig attention_config(const FlashNormAttentionBackwardArguments& arguments,
                                 const DeviceFacts& device);

}  // namespace freenorm::detail
