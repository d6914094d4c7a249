// Queries the facts that the planner needs.
#include "host/runtime/device_facts.h"

#include "device/context.h"
#include "gemm/kernel_table.h"
#include "host/runtime/launch.h"
#include "host/runtime/made_once.h"

namespace freenorm::detail {
namespace {

int attribute(cudaDeviceAttr which, int device) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, which, device), "querying the GPU");
  return value;
}

// A GPU that reports no rate gets poor plans, but no estimate divides by zero.
Hardware hardware_of(int device) {
  const auto positive = [&](cudaDeviceAttr which) { return std::max(attribute(which, device), 1); };
  return {.sms = positive(cudaDevAttrMultiProcessorCount),
          .clock_khz = positive(cudaDevAttrClockRate),
          .memory_clock_khz = positive(cudaDevAttrMemoryClockRate),
          .memory_bus_bits = positive(cudaDevAttrGlobalMemoryBusWidth),
          .l2_bytes = positive(cudaDevAttrL2CacheSize)};
}

DeviceFacts narrowed(const DeviceFacts& whole, int sms) {
  DeviceFacts facts = whole.with_sm_count(std::clamp(sms, 1, whole.sm_count));
  facts.most_peers = DeviceFacts::peers_within(facts.sm_count);
  facts.is_share |= facts.sm_count < whole.sm_count;
  return facts;
}

DeviceFacts query(Stream stream) {
  const int device = current_device();
  DeviceFacts facts{.major = attribute(cudaDevAttrComputeCapabilityMajor, device),
                    .sm_count = attribute(cudaDevAttrMultiProcessorCount, device),
                    .shared_bytes = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device),
                    .built_dtypes = 0,
                    .hardware = hardware_of(device)};
  for (const DType dtype : kBuiltDTypes) {
    facts.built_dtypes |= bit_of(dtype);
  }
  if (facts.major < 8) {
    fail(StatusCode::kUnsupported, "GPU ", device, " has compute capability ", facts.major,
         ".x; expected 8.0 (Ampere) or later");
  }
  if (facts.is_hopper()) {
    // Every instance takes a whole SM's shared memory, so any one stands for all.
    const GemmKernel kernel =
        find_kernel<PostNorm>({kBuiltDTypes.front(), GemmRow<PostNorm>::kTiles.front()});
    const Launcher launcher(kernel.function, kernel.tile.threads(), kernel.shared_bytes);
    for (int size = 1; size <= kMaxClusterSize; ++size) {
      facts.resident_clusters[size] = launcher.resident_clusters(size, stream);
    }
    // The device's attribute counts SMs that a green context does not have.
    return narrowed(facts, facts.resident_clusters[1]);
  }
  return facts;
}

}  // namespace

DeviceFacts Site::device() const {
  std::optional<ContextId> context = context_of(stream);
  if (!context) {
    check(cudaSetDevice(current_device()), "starting to use the GPU");
    context = context_of(stream);
  }
  if (!context) {
    fail(StatusCode::kCudaError, "the stream has no CUDA context");
  }
  static MadeOnce<ContextId, DeviceFacts> all;
  const DeviceFacts& facts = all.get(*context, [&] { return query(stream); });
  return spare_sms > 0 ? narrowed(facts, facts.sm_count - spare_sms) : facts;
}

}  // namespace freenorm::detail
