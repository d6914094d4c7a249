// How a CTA of either attention kernel joins its team, and leaves it.
#pragma once

#include <cooperative_groups.h>

#include "attention/head_norms.cuh"

namespace freenorm::detail {

// The CTAs of a team work on the same tiles, one head each. Each member is for the whole CTA.
struct TeamCta {
  const AttentionParams& params;
  int warp;
  Peers team;
  HeadExchange exchange;

  FREENORM_DEVICE TeamCta(const AttentionParams& all, HeadNormStorage& norms)
      : params(all),
        warp(uniform_warp_index()),
        team{all.heads, static_cast<int>(blockIdx.x % all.heads),
             static_cast<int>(blockIdx.x / all.heads)},
        exchange(all.exchange, team, norms.mailbox, warp) {}

  [[nodiscard]] FREENORM_DEVICE int head() const { return team.rank; }

  // One thread calls `initialize_barriers`. The warps that `schedule` get the team's share.
  template <class Initialize>
  FREENORM_DEVICE Share join(HeadNormStorage& norms, bool schedules,
                             Initialize initialize_barriers) const {
    const bool exchanges = warp < kAttentionWarps;
    if (exchanges) {
      exchange.clear(Transport::kCluster);
    }
    if (threadIdx.x == 0) {
      initialize_barriers();
      cutlass::arch::fence_barrier_init();
    }
    // Up to here, a launch that is not cooperative may overlap the kernel before it in the stream.
    cudaGridDependencySynchronize();
    cudaTriggerProgrammaticLaunchCompletion();
    if (exchanges) {
      exchange.clear(Transport::kGlobal);
    }
    norms.load(params, head(), warp);
    const Share share = schedules ? params.schedule.share(team.team) : Share{};
    // All threads of the team meet. Guards the use of its barriers, mailboxes and norm parameters.
    if (exchange.needs_whole_grid()) {
      cooperative_groups::this_grid().sync();
    } else {
      in_cluster() ? cute::cluster_sync() : __syncthreads();
    }
    return share;
  }

  // No CTA may exit while another can still read its mailbox.
  FREENORM_DEVICE void leave() const {
    if (in_cluster()) {
      cute::cluster_sync();
    }
  }

 private:
  [[nodiscard]] FREENORM_DEVICE bool in_cluster() const {
    return params.exchange.transport == Transport::kCluster;
  }
};

}  // namespace freenorm::detail
