// Passes tiles of q to a forward kernel's warpgroups in round-robin order, each with a TileInfo
// that describes it.
#pragma once

#include "attention/kv_block.cuh"
#include "hopper/round_robin_pipeline.cuh"

namespace freenorm::detail {

// The tiles themselves are stored outside this struct, since they need more alignment.
template <int kSize_, int kWarpGroups_, int kStages, class TileInfo_>
struct QueryPipeline {
  static constexpr int kSize = kSize_;
  static constexpr int kWarpGroups = kWarpGroups_;
  // The number of peers whose statistics a lane awaits together. With three warpgroups, registers
  // are short.
  static constexpr int kPeersAtOnce = kWarpGroups > 2 ? 4 : 8;
  using TileInfo = TileInfo_;
  using Tiles = std::byte[kStages][HeadShape<kSize>::kTileBytes];

  TileInfo tile_infos[kStages];  // Each is guarded by the barriers of its stage.
  RoundRobinPipeline<kStages, kWarpGroups> stages;

  FREENORM_DEVICE void initialize() { stages.initialize(kWarpsPerGroup); }

  // The whole producer warp calls `load` or `close`.
  FREENORM_DEVICE void load(std::uint32_t count, const CUtensorMap& q, HeadCoord coord,
                            Tiles& tiles, const TileInfo& info) {
    stages.produce(count, HeadShape<kSize>::kTileBytes, [&](Barrier& full) {
      load_tile<kSize>(q, coord, tiles[stages.stage_of(count)], full);
      tile_infos[stages.stage_of(count)] = info;
    });
  }

  // Ends the tiles by giving each warpgroup a blank TileInfo.
  FREENORM_DEVICE void close(std::uint32_t count) {
#pragma unroll 1
    for (int warpgroup = 0; warpgroup < kWarpGroups; ++warpgroup, ++count) {
      stages.produce(count, 0, [&](Barrier&) { tile_infos[stages.stage_of(count)] = {}; });
    }
  }
};

}  // namespace freenorm::detail
