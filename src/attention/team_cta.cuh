// How a CTA of either attention kernel joins its team, and leaves it.
#pragma once

#include <cooperative_groups.h>

#include "attention/head_norms.cuh"
#include "norm/row_exchange.cuh"

namespace freenorm::detail {

// The CTAs of a team work on the same tiles, one head each. All threads join and leave.
template <class Exchange>
struct TeamCta {
  const AttentionParams& params;
  int warp;
  Peers team;
  Exchange exchange;

  FREENORM_DEVICE TeamCta(const AttentionParams& all, typename Exchange::Box& mailbox)
      : params(all),
        warp(uniform_warp_index()),
        team{all.heads, static_cast<int>(blockIdx.x % all.heads),
             static_cast<int>(blockIdx.x / all.heads)},
        exchange(all.exchange, team, mailbox, warp) {
    __builtin_assume(warp >= 0);
  }

  [[nodiscard]] FREENORM_DEVICE int head() const { return team.rank; }

  // One thread calls `initialize_barriers`. The team's `share` is found in shared memory, since the
  // warps that go through it have few registers.
  template <class Initialize>
  FREENORM_DEVICE void join(HeadNormStorage& norms, Share& share,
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
    if (warp == kAttentionWarps - 1) {
      share = params.schedule.share(team.team);
    }
    // All threads of the team meet. Guards its barriers, mailboxes, norm parameters and share.
    if (exchange.needs_whole_grid()) {
      cooperative_groups::this_grid().sync();
    } else {
      in_cluster() ? cute::cluster_sync() : __syncthreads();
    }
  }

  // For `threads` of each CTA: zeroes the rows that lie outside every packed sequence.
  FREENORM_DEVICE void zero_padding(const Heads& result, int thread, int threads) const {
    constexpr int kRowChunks = kHeadSize * 2 / sizeof(uint4);
    const Sequences& sequences = params.schedule.sequences;
    const int step = threads / kRowChunks;
    const auto zero = [&](int begin, int end) {
      auto* first = static_cast<std::uint16_t*>(result.data) + head() * result.head_stride;
#pragma unroll 1
      for (int row = begin + team.team * step + thread / kRowChunks; row < end;
           row += params.schedule.teams * step) {
        reinterpret_cast<uint4*>(first + row * result.token_stride)[thread % kRowChunks] = {};
      }
    };
    if (sequences.is_packed()) {
      zero(0, sequences.offset(0));
      zero(sequences.offset(sequences.count), sequences.rows);
    }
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
