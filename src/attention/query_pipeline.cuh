// Deals tiles of q to a forward kernel's warpgroups in turn, each with a ticket that says what it
// is.
#pragma once

#include "attention/kv_block.cuh"
#include "hopper/round_robin_pipeline.cuh"

namespace freenorm::detail {

// The tiles lie apart from this, since they need more alignment.
template <int kSize_, int kGroups_, int kStages, class Ticket_>
struct QueryPipeline {
  static constexpr int kSize = kSize_;
  static constexpr int kGroups = kGroups_;
  // Whose statistics a lane awaits together. With three warpgroups, registers are short.
  static constexpr int kPeersAtOnce = kGroups > 2 ? 4 : 8;
  using Ticket = Ticket_;
  using Tiles = std::byte[kStages][HeadShape<kSize>::kTileBytes];

  Ticket tickets[kStages];  // Each is guarded as its stage is.
  RoundRobinPipeline<kStages, kGroups> stages;

  FREENORM_DEVICE void initialize() { stages.initialize(kWarpsPerGroup); }

  // These two are for a whole warp, the producer.
  FREENORM_DEVICE void load(std::uint32_t count, const CUtensorMap& q, HeadCoord coord,
                            Tiles& tiles, const Ticket& ticket) {
    stages.produce(count, HeadShape<kSize>::kTileBytes, [&](Barrier& full) {
      load_tile<kSize>(q, coord, tiles[stages.stage_of(count)], full);
      tickets[stages.stage_of(count)] = ticket;
    });
  }

  // Gives each warpgroup a blank ticket.
  FREENORM_DEVICE void close(std::uint32_t count) {
#pragma unroll 1
    for (int group = 0; group < kGroups; ++group, ++count) {
      stages.produce(count, 0, [&](Barrier&) { tickets[stages.stage_of(count)] = {}; });
    }
  }
};

}  // namespace freenorm::detail
