// Real and imagined GPUs, for the planners.
#pragma once

#include <array>

#include "host/runtime/device_facts.h"

namespace freenorm::detail {

// Each has the clocks and the memory of an H200.
constexpr DeviceFacts gpu_of(int major, int sms,
                             const std::array<int, kMaxClusterSize + 1>& resident_clusters = {}) {
  return {.major = major,
          .sm_count = sms,
          .most_peers = DeviceFacts::peers_within(sms),
          .resident_clusters = resident_clusters,
          .hardware = {.sms = sms,
                       .clock_khz = 1980000,
                       .memory_clock_khz = 3201000,
                       .memory_bus_bits = 6016,
                       .l2_bytes = 60 << 20}};
}

constexpr DeviceFacts as_share(DeviceFacts facts) {
  facts.is_share = true;
  return facts;
}

inline constexpr DeviceFacts kH200 =
    gpu_of(9, 132, {0, 132, 66, 39, 30, 22, 17, 15, 15, 7, 7, 7, 7, 7, 7, 7, 7});
inline constexpr DeviceFacts kPartition = gpu_of(9, 16, {0, 16, 8, 4, 4, 2, 2, 2, 0});
inline constexpr DeviceFacts kNoClusters = gpu_of(9, 78, {0, 78});
inline constexpr DeviceFacts kFewSms = gpu_of(9, 9, {0, 9, 4, 3, 2, 1, 1, 1, 1});
inline constexpr DeviceFacts kA100 = gpu_of(8, 108);

// Green contexts, as measured on an H100. The last ignores the co-scheduling of SMs.
inline constexpr DeviceFacts kGreen64 = as_share(gpu_of(9, 64, {0, 64, 32, 16, 16, 8, 8, 8, 8}));
inline constexpr DeviceFacts kGreen16 = as_share(gpu_of(9, 16, {0, 16, 8, 4, 4, 2, 2, 2, 2}));
inline constexpr DeviceFacts kGreen16InPairs = as_share(gpu_of(9, 16, {0, 16, 8}));

inline constexpr std::array kHoppers{kH200,    kPartition, kNoClusters,    kFewSms,
                                     kGreen64, kGreen16,   kGreen16InPairs};

}  // namespace freenorm::detail
