// All that the planner knows of a GPU.
#pragma once

#include <array>

#include "hopper/geometry.h"

namespace freenorm::detail {

struct DeviceFacts {
  int major = 0;  // The major compute capability.
  int sm_count = 0;
  bool launches_cooperatively = false;
  // By cluster size, how many clusters of one-SM CTAs fit at once. A cluster stays within one GPC,
  // so wide ones strand SMs, by an amount that differs from card to card.
  std::array<int, kMaxClusterSize + 1> resident_clusters = {};
  int shared_bytes = 0;  // The most shared memory that one CTA can have.

  [[nodiscard]] bool is_hopper() const { return major == 9; }

  bool operator==(const DeviceFacts&) const = default;
};

// Asks the driver once per device. Throws if the device is older than Ampere.
DeviceFacts current_device_facts();

}  // namespace freenorm::detail
