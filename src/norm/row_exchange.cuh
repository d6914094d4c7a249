// Merges the statistics of rows whose columns are spread over several CTAs, the peers.
#pragma once

#include <cuda/atomic>

#include "hopper/cluster.cuh"
#include "hopper/wait.cuh"
#include "norm/mailbox.h"
#include "norm/pivoted_sums.h"
#include "norm/row_gradient.h"
#include "warp/fragment.cuh"

namespace freenorm::detail {

struct PeerGroup {
  int count;
  int rank;   // This CTA's place among the peers. In a cluster, it is the CTA's rank.
  int index;  // Which of the grid's peer groups this is.
};

// The two floats that each kind of statistics sends. A peer's number of columns is known already.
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
//
// A lane keeps `kBatch` loads in flight. Each load costs two registers, and its share of the merge
// whether or not there is such a peer.
//
// A row's two lanes pass the same part, and read alternate peers. With two `kParts`, each has a
// part of its own instead, and reads every peer.
template <int kRows, int kPeerColumns, int kBatch = 4, int kParts = 1>
class RowExchange {
 public:
  using Mailbox = detail::Mailbox<kRows * kParts>;

  FREENORM_DEVICE RowExchange(const ExchangeParams& params, PeerGroup peers, Mailbox& shared,
                              int warp)
      : params_(params), peers_(peers) {
    Mailbox* first = &shared;
    if (params.transport == Transport::kGlobal) {
      first = static_cast<Mailbox*>(params.mailboxes) + peers.index * peers.count;
    } else if (params.transport == Transport::kCluster) {
      // On sm_90 the rank is one byte of the address, so the CTAs lie evenly spaced.
      first = in_rank(&shared, 0);
      pitch_ =
          reinterpret_cast<std::byte*>(in_rank(&shared, 1)) - reinterpret_cast<std::byte*>(first);
    }
    first_ = reinterpret_cast<std::byte*>(&first->slots[0][warp * kWarpRows * kParts]);
  }

  // Clears the mailbox, if the exchange uses this transport. All peers must have done so, and
  // synced at a barrier, before the first receive.
  FREENORM_DEVICE void clear(Transport transport) const {
    if (params_.transport == transport) {
#pragma unroll
      for (int index = 0; index < kMailboxSlots; index += kReaders) {
        slot(peers_.rank, index + reader_of(lane_index()), lane_index())
            .store(0, cuda::memory_order_relaxed);
      }
    }
  }

  [[nodiscard]] FREENORM_DEVICE bool has_peers() const {
    return params_.transport != Transport::kNone;
  }

  // Lanes with the same part write the same bits, which spares them a branch.
  template <class Part>
  FREENORM_DEVICE void send(Part part) const {
    if (has_peers()) {
      slot(opaque(peers_.rank), slot_of(round_), fresh_lane_index())
          .store(seal(payload_of(part), round_), cuda::memory_order_relaxed);
    }
  }

  // Returns the whole row's statistics. The order of the merge is fixed, so the bits are too.
  template <class Part>
  FREENORM_DEVICE Part receive(Part part) {
    return receive(part, {}, [](Part total, float columns, Payload payload) {
      return merge(total, columns, payload);
    });
  }

  // Receives a round, and merges it by calling `add(total, columns, payload)` for each peer. To
  // fill a batch, `add` is also called with no columns and `filler` as the payload. With no peers,
  // the total is `alone`.
  template <class Total, class Add>
  FREENORM_DEVICE Total receive(Total alone, Payload filler, Add add) {
    if (!has_peers()) {
      return alone;
    }
    const int lane = fresh_lane_index();
    Total total;
    int first = 0;
#pragma unroll 1
    do {
      total = kReaders == 1 && peers_.count - first <= kBatch / 2
                  ? add_batch<kBatch / 2>(total, filler, add, first, lane)
                  : add_batch<kBatch>(total, filler, add, first + reader_of(lane), lane);
      first += kBatch * kReaders;
    } while (first < peers_.count);
    ++round_;
    if constexpr (kReaders == 2) {
      const auto from_reader = [&](int reader) {
        return map_floats(total, [&](float value) {
          return __shfl_sync(kWholeWarp, value, reader * kHalves + lane % kHalves, kQuadSize);
        });
      };
      total = merge(from_reader(0), from_reader(1));
    }
    return total;
  }

 private:
  static constexpr int kReaders = kQuadSize / kHalves / kParts;  // The lanes that read each part.

  static FREENORM_DEVICE int reader_of(int lane) { return lane / kHalves % kReaders; }

  using Atomic = cuda::atomic_ref<Message, cuda::thread_scope_device>;

  [[nodiscard]] FREENORM_DEVICE Atomic slot(int peer, std::uint32_t index, int lane) const {
    const int message = kParts == 1 ? own_row(lane) : lane;
    const std::uint32_t place =
        peer * pitch_ + (index * kRows * kParts + message) * sizeof(Message);
    return Atomic(*reinterpret_cast<Message*>(first_ + place));
  }

  template <int kLoads, class Total, class Add>
  [[nodiscard]] FREENORM_DEVICE Total add_batch(Total total, Payload filler, Add add,
                                                int first_peer, int lane) const {
    Payload payloads[kLoads];
    spin_until("a peer's row statistics", [&] {
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        const int peer = first_peer + i * kReaders;
        const Message message =
            peer < peers_.count ? slot(peer, slot_of(round_), lane).load(cuda::memory_order_relaxed)
                                : seal(filler, round_);
        payloads[i] = unseal(message, round_);
      }
      return !__any_sync(kWholeWarp, any_is_stale(payloads));
    });
    const auto columns_left = static_cast<float>(params_.columns - first_peer * kPeerColumns);
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const float columns =
          fminf(fmaxf(columns_left - i * kReaders * kPeerColumns, 0), kPeerColumns);
      total = add(total, columns, payloads[i]);
    }
    return total;
  }

  const ExchangeParams& params_;
  PeerGroup peers_;
  std::byte* first_;  // The warp's rows in the first peer's mailbox.
  std::uint32_t pitch_ = sizeof(Mailbox);
  std::uint32_t round_ = 0;
};

}  // namespace freenorm::detail
