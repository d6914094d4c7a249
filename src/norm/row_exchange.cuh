// Merges the statistics of rows whose columns are spread over several CTAs, the peers.
#pragma once

#include <cuda/atomic>

#include "hopper/cluster.cuh"
#include "hopper/fragment.cuh"
#include "hopper/wait.cuh"
#include "norm/mailbox.h"
#include "norm/pivoted_sums.h"
#include "norm/row_gradient.h"

namespace freenorm::detail {

struct Peers {
  int count;
  int rank;  // This CTA's place among them; in a cluster, its rank there.
  int team;  // Which of the grid's sets of peers they are.
};

// What travels of each kind of statistics. A peer's number of columns is known already.
FREENORM_DEVICE Payload payload_of(Moments part) { return {part.mean, part.m2}; }
FREENORM_DEVICE Payload payload_of(GradientSums part) { return {part.values, part.products}; }
FREENORM_DEVICE Payload payload_of(Sums part) { return {part.values, part.squares}; }

FREENORM_DEVICE Moments merge(Moments total, float columns, Payload payload) {
  return merge(total, Moments{columns, payload.first, payload.second});
}
FREENORM_DEVICE GradientSums merge(GradientSums total, float, Payload payload) {
  return merge(total, GradientSums{payload.first, payload.second});
}
FREENORM_DEVICE Sums merge(Sums total, float, Payload payload) {
  return merge(total, Sums{payload.first, payload.second});
}

// One warp's end of the exchange. It talks only to the same warp of each peer. Lanes pass and get
// the `Part` of their own row, half `quad_lane() % 2`. Sends and receives alternate, and all peers
// make the same number of them. A CTA must not exit while a peer in its cluster may still receive.
template <int kRows, int kPeerColumns>
class RowExchange {
 public:
  FREENORM_DEVICE RowExchange(const ExchangeParams& params, Peers peers, Mailbox<kRows>& shared,
                              int warp)
      : params_(params), peers_(peers), shared_(shared), warp_(warp) {}

  // Clears the mailbox, if the exchange uses this transport. All peers must have done so, and met
  // at a barrier, before the first receive.
  FREENORM_DEVICE void clear(Transport transport) const {
    static_assert(kQuadSize == kHalves * kMailboxSlots);
    if (params_.transport == transport) {
      post(quad_lane() / kHalves, 0);
    }
  }

  [[nodiscard]] FREENORM_DEVICE bool has_peers() const {
    return params_.transport != Transport::kNone;
  }

  [[nodiscard]] FREENORM_DEVICE bool needs_whole_grid() const {
    return params_.transport == Transport::kGlobal;
  }

  template <class Part>
  FREENORM_DEVICE void send(Part part) const {
    if (quad_lane() < kHalves) {
      post(slot_of(round_), seal(payload_of(part), round_));
    }
  }

  // The whole row's statistics. The order of the merge is fixed, so the bits are too.
  template <class Part>
  FREENORM_DEVICE Part receive(Part part) {
    if (!has_peers()) {
      return part;
    }
    Part total;
#pragma unroll 1
    for (int first = 0; first < peers_.count; first += kBatch * kReaders) {
      total = merge_batch(total, first + quad_lane() / kHalves);
    }
    ++round_;
    const auto from_reader = [&](int reader) {
      const int lane = reader * kHalves + quad_lane() % kHalves;
      return map_floats(
          total, [&](float value) { return __shfl_sync(kWholeWarp, value, lane, kQuadSize); });
    };
    return merge(from_reader(0), from_reader(1));
  }

 private:
  // Two lanes serve each row, and read alternate peers.
  static constexpr int kReaders = kQuadSize / kHalves;
  // Loads that a lane keeps in flight. Each costs two registers beside a full accumulator.
  static constexpr int kBatch = 4;

  using Atomic = cuda::atomic_ref<Message, cuda::thread_scope_device>;

  [[nodiscard]] FREENORM_DEVICE Mailbox<kRows>& global(int peer) const {
    return static_cast<Mailbox<kRows>*>(params_.mailboxes)[peers_.team * peers_.count + peer];
  }

  [[nodiscard]] FREENORM_DEVICE Message* slot(Mailbox<kRows>& mailbox, std::uint32_t index) const {
    return &mailbox.slots[index][warp_ * kWarpRows + own_row(fresh_lane_index())];
  }

  FREENORM_DEVICE void post(std::uint32_t index, Message message) const {
    if (params_.transport == Transport::kCluster) {
      Atomic(*slot(shared_, index)).store(message, cuda::memory_order_relaxed);
    } else if (params_.transport == Transport::kGlobal) {
      Atomic(*slot(global(peers_.rank), index)).store(message, cuda::memory_order_relaxed);
    }
  }

  // Waits for the messages at `address(peer - first_peer)`. Those of peers past the last are empty.
  template <class Address>
  FREENORM_DEVICE void collect(Message (&messages)[kBatch], int first_peer, Address address) const {
    spin_until("a peer's row statistics", [&] {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int peer = first_peer + i * kReaders;
        messages[i] = peer < peers_.count
                          ? Atomic(*address(i * kReaders)).load(cuda::memory_order_relaxed)
                          : seal({}, round_);
      }
      bool all_came = true;
#pragma unroll
      for (const Message message : messages) {
        all_came &= is_from(message, round_);
      }
      return __all_sync(kWholeWarp, all_came);
    });
  }

  template <class Part>
  [[nodiscard]] FREENORM_DEVICE Part merge_batch(Part total, int first_peer) const {
    Message messages[kBatch];
    if (params_.transport == Transport::kCluster) {
      Message* local = slot(shared_, slot_of(round_));
      collect(messages, first_peer,
              [&](int offset) { return in_rank(local, first_peer + offset); });
    } else {
      Message* first = slot(global(first_peer), slot_of(round_));
      collect(messages, first_peer,
              [&](int offset) { return first + offset * kMailboxSlots * kRows; });
    }
    const auto columns_left = static_cast<float>(params_.columns - first_peer * kPeerColumns);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const float columns =
          fminf(fmaxf(columns_left - i * kReaders * kPeerColumns, 0), kPeerColumns);
      total = merge(total, columns, unseal(messages[i]));
    }
    return total;
  }

  const ExchangeParams& params_;
  Peers peers_;
  Mailbox<kRows>& shared_;
  int warp_;
  std::uint32_t round_ = 0;
};

}  // namespace freenorm::detail
