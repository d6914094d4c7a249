// All that the planner knows of a GPU, and of the kernels that this build has for it.
#pragma once

#include <algorithm>
#include <array>

#include "freenorm/views.h"
#include "hopper/geometry.h"

namespace freenorm::detail {

inline constexpr const char* kDTypeLeftOut =
    "this build has no fused kernels for this dtype; see the CMake option FREENORM_DTYPES";

constexpr unsigned bit_of(DType dtype) { return 1U << static_cast<unsigned>(dtype); }

// The whole GPU, however few of its SMs a call may use. The cost model takes its rates from this.
struct Hardware {
  int sms = 0;
  int clock_khz = 0;
  int memory_clock_khz = 0;
  int memory_bus_bits = 0;
  int l2_bytes = 0;

  // The peak rate, in a cycle of the SM's clock. The bus moves data on both edges of its own.
  [[nodiscard]] constexpr double dram_bytes_per_cycle() const {
    return 2.0 * memory_clock_khz * memory_bus_bits / 8 / clock_khz;
  }

  bool operator==(const Hardware&) const = default;
};

struct DeviceFacts {
  int major = 0;  // The major compute capability.
  int sm_count = 0;
  // The most CTAs in a peer group of several clusters. See `peers_within`.
  int most_peers = 0;
  // By cluster size, how many clusters of one-SM CTAs fit at once. A cluster stays within one GPC,
  // so wide ones strand SMs, by an amount that differs from card to card.
  std::array<int, kMaxClusterSize + 1> resident_clusters = {};
  int shared_bytes = 0;         // The most shared memory that one CTA can have.
  unsigned built_dtypes = ~0U;  // The bit_of each dtype that Hopper's kernels were compiled for.
  bool is_share = false;        // sm_count is only some of the GPU's.
  Hardware hardware = {};

  // A launch holds SMs while one of its peer groups is incomplete. With groups of this size, four
  // launches can do so at once and leave room for a cluster, or three beside a kernel that holds a
  // quarter of the SMs. docs/architecture.md has the argument.
  static constexpr int peers_within(int sms) { return sms / 4; }

  // The same device, for grids of `sms` CTAs.
  [[nodiscard]] constexpr DeviceFacts with_sm_count(int sms) const {
    DeviceFacts facts = *this;
    facts.sm_count = facts.resident_clusters[1] = sms;
    for (int size = 2; size <= kMaxClusterSize; ++size) {
      facts.resident_clusters[size] = std::min(resident_clusters[size], sms / size);
    }
    return facts;
  }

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

// Where a call runs.
struct Site {
  Stream stream = nullptr;
  int spare_sms = 0;  // To be left for other work, as with PyTorch's SM carve-out.

  // The current device, as far as the stream's context has it. Asks the driver once for each
  // context. Throws if the device is older than Ampere.
  [[nodiscard]] DeviceFacts device() const;
};

}  // namespace freenorm::detail
