// All that the planner knows of a GPU, and of the kernels that this build has for it.
#pragma once

#include <array>

#include "freenorm/views.h"
#include "hopper/geometry.h"

namespace freenorm::detail {

inline constexpr const char* kDTypeLeftOut =
    "this build has no fused kernels for this dtype; see the CMake option FREENORM_DTYPES";

constexpr unsigned bit_of(DType dtype) { return 1U << static_cast<unsigned>(dtype); }

struct DeviceFacts {
  int major = 0;  // The major compute capability.
  int sm_count = 0;
  bool launches_cooperatively = false;
  // By cluster size, how many clusters of one-SM CTAs fit at once. A cluster stays within one GPC,
  // so wide ones strand SMs, by an amount that differs from card to card.
  std::array<int, kMaxClusterSize + 1> resident_clusters = {};
  int shared_bytes = 0;         // The most shared memory that one CTA can have.
  unsigned built_dtypes = ~0U;  // The bit_of each dtype that Hopper's kernels were compiled for.

  [[nodiscard]] bool is_hopper() const { return major == 9; }
  [[nodiscard]] bool is_built(DType dtype) const { return (built_dtypes & bit_of(dtype)) != 0; }

  // Why no fused kernel for operands of `dtype` can run here, or null if one can.
  [[nodiscard]] const char* why_no_kernels(DType dtype) const {
    if (!is_hopper()) {
      return "the fused kernels need a Hopper GPU";
    }
    return is_built(dtype) ? nullptr : kDTypeLeftOut;
  }

  bool operator==(const DeviceFacts&) const = default;
};

// Asks the driver once per device. Throws if the device is older than Ampere.
const DeviceFacts& current_device_facts();

}  // namespace freenorm::detail
