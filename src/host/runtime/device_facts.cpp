// Queries the facts that the planner needs.
#include "host/runtime/device_facts.h"

#include "gemm/kernel_table.h"
#include "host/runtime/launch.h"
#include "host/runtime/per_device.h"

namespace freenorm::detail {
namespace {

int attribute(cudaDeviceAttr which, int device) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, which, device), "querying the GPU");
  return value;
}

DeviceFacts query(int device) {
  DeviceFacts facts{.major = attribute(cudaDevAttrComputeCapabilityMajor, device),
                    .sm_count = attribute(cudaDevAttrMultiProcessorCount, device),
                    .launches_cooperatively = attribute(cudaDevAttrCooperativeLaunch, device) != 0,
                    .shared_bytes = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device),
                    .built_dtypes = 0};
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
    facts.resident_clusters[1] = facts.sm_count;
    for (int size = 2; size <= kMaxClusterSize; ++size) {
      facts.resident_clusters[size] = launcher.resident_clusters(size);
    }
  }
  return facts;
}

}  // namespace

const DeviceFacts& current_device_facts() {
  static PerDevice<DeviceFacts> facts;
  return facts.get(query);
}

}  // namespace freenorm::detail
