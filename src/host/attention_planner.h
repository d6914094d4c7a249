// Lays out the attention kernels. Pure, with no GPU involved.
#pragma once

#include "attention/schedule.h"
#include "freenorm/attention.h"
#include "host/device_facts.h"
#include "norm/mailbox.h"

namespace freenorm::detail {

// A team has one CTA for each head. The workspace holds any mailboxes.
struct AttentionConfig {
  AttentionSchedule schedule = {};  // With no teams if there is nothing to write.
  Transport transport = Transport::kNone;
  Plan plan = {};
};

// Throws kUnsupported if the kernel cannot take the call.
AttentionConfig attention_config(const FlashNormAttentionArguments& arguments,
                                 const DeviceFacts& device);

}  // namespace freenorm::detail
