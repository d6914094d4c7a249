// Plans the calls that take the portable kernels. Any other call gets no config.
#pragma once

#include <optional>

#include "host/attention/planning/planner.h"

namespace freenorm::detail {

// `device` is as the request wants it seen.
std::optional<AttentionConfig> portable_config(const FlashNormAttentionArguments& arguments,
                                               const DeviceFacts& device);
std::optional<AttentionConfig> portable_config(const FlashNormAttentionBackwardArguments& arguments,
                                               const DeviceFacts& device,
                                               const DeviceFacts& actual_device);

}  // namespace freenorm::detail
