// How a CTA of an attention kernel joins its peer group, and leaves it.
#pragma once

#include "attention/head_norms.cuh"
#include "attention/padding.cuh"
#include "norm/row_exchange.cuh"
#include "scheduler/peer_group.cuh"

namespace freenorm::detail {

// The CTAs of a peer group work on the same tiles, one head each. All threads join and leave.
template <class Exchange, int kSize, int kConsumerWarps>
struct PeerCta {
  const AttentionParams& params;
  int seat;
  int warp;
  PeerGroup peers;
  Exchange exchange;

  FREENORM_DEVICE PeerCta(const AttentionParams& all, int own_seat, int peer_count,
                          typename Exchange::Mailbox& mailbox)
      : params(all),
        seat(own_seat),
        warp(uniform_warp_index()),
        peers{peer_count, seat % peer_count, seat / peer_count},
        exchange(all.exchange, peers, mailbox, warp) {
    __builtin_assume(warp >= 0);
  }

  [[nodiscard]] FREENORM_DEVICE int head() const { return peers.rank; }

  // One thread calls `initialize_barriers`. Then one warp calls `prepare`, which may read the
  // inputs.
  template <class Initialize, class Prepare>
  FREENORM_DEVICE void join(HeadNormStorage<kSize>& norms, Initialize initialize_barriers,
                            Prepare prepare) const {
    const bool exchanges = warp < kConsumerWarps;
    if (exchanges) {
      exchange.clear(Transport::kCluster);
    }
    if (threadIdx.x == 0) {
      initialize_barriers();
      cutlass::arch::fence_barrier_init();
    }
    // With PDL, everything up to here may overlap the previous kernel in the stream.
    cudaGridDependencySynchronize();
    cudaTriggerProgrammaticLaunchCompletion();
    if (exchanges) {
      exchange.clear(Transport::kGlobal);
    }
    norms.load(params, head(), warp);
    if (warp == kConsumerWarps - 1) {
      prepare();
    }
    // All threads of the peer group sync. Guards the use of its barriers, mailboxes and all that
    // was prepared.
    in_cluster() ? cute::cluster_sync() : sync_seated_peers(params.queues, seat, warp);
  }

  // Zeroes the padding of `result`. In each CTA of all `peer_groups`, `threads` threads call this.
  FREENORM_DEVICE void zero_padding(const Heads& result, const Sequences& sequences,
                                    int peer_groups, int thread, int threads) const {
    detail::zero_padding<kSize>(
        result, sequences,
        {head(), peers.count, peers.index * threads + thread, peer_groups * threads});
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
