// A row group of whole warps that is spread over a cluster, which is all values of blockIdx.x. Only
// Hopper runs it; code for older GPUs traps.
#pragma once

#include <cuda/ptx>

#include "streaming/row_group.cuh"

namespace freenorm::detail {

class SplitRowGroup {
  static constexpr int kMostWarps = kMaxThreadsPerRow / kWarpSize;  // In one CTA.

  // Rounds alternate between the two copies of `parts` and of `landed`. A warp sends round r + 2
  // only after it has received round r + 1, which every other warp sent only after reading round r.
  struct Storage {
    float parts[2][kMostCtasPerRow * kMostWarps * SharedSums<4>::kRoles];
    // For each row group, its first thread arrives, and the stores of its warps in every CTA count
    // bytes; its warps in this CTA wait. Guards reading the warps' sums. So no CTA exits with
    // stores to it on their way.
    std::uint64_t landed[2][kMostWarps];
  };

 public:
  static constexpr int kSharedBytes = sizeof(Storage);

  // Every thread of the cluster calls this.
  static FREENORM_DEVICE void prepare() {
#if __CUDA_ARCH__ >= 900
    using namespace cuda::ptx;
    if (threadIdx.x < 2) {
      mbarrier_init(&storage().landed[threadIdx.x][threadIdx.y], 1);
    }
    fence_mbarrier_init(sem_release, scope_cluster);
    barrier_cluster_arrive();  // All threads sync. Guards the use of any barrier.
    barrier_cluster_wait();
#else
    __trap();
#endif
  }

  // Sums `values` over the whole row group. Unlike RowGroup::sums, it never calls `sync`.
  template <std::size_t kCount, class Sync>
  FREENORM_DEVICE Floats<kCount> sums(Floats<kCount> values, Sync) {
#if __CUDA_ARCH__ >= 900
    using namespace cuda::ptx;
    using Sums = SharedSums<kCount>;
    const unsigned warps = blockDim.x / kWarpSize;
    const unsigned lane = threadIdx.x % kWarpSize;
    float* parts = storage().parts[round_ % 2] + threadIdx.y * gridDim.x * warps * Sums::kRoles;
    std::uint64_t* landed = &storage().landed[round_ % 2][threadIdx.y];
    const Sums of_warp = Sums::template of<kWarpSize>(values, kWarpSize);
    if (const unsigned rank = lane / Sums::kRoles; rank < gridDim.x) {
      const unsigned warp = blockIdx.x * warps + threadIdx.x / kWarpSize;
      float* own = &parts[warp * Sums::kRoles + Sums::role()];
      st_async(static_cast<float*>(__cluster_map_shared_rank(own, rank)), of_warp.own,
               static_cast<std::uint64_t*>(__cluster_map_shared_rank(landed, rank)));
    }
    if (threadIdx.x == 0) {
      mbarrier_arrive_expect_tx(sem_release, scope_cta, space_shared, landed,
                                gridDim.x * warps * Sums::kRoles * sizeof(float));
    }
    // The scope is the CTA's, since the stores land in its shared memory before they count.
    while (!mbarrier_try_wait_parity(landed, round_ / 2 % 2)) {
    }
    ++round_;
    values =
        Sums::template of_parts<kWarpSize, kMostCtasPerRow * kMostWarps>(parts, gridDim.x * warps)
            .all();
#endif
    return values;
  }

 private:
  static FREENORM_DEVICE Storage& storage() {
    __shared__ Storage shared;
    return shared;
  }

  unsigned round_ = 0;
};

}  // namespace freenorm::detail
