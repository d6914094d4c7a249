// The backward kernel's work tiles and shared memory, and the pipelines through which its warps
// pass data on.
#pragma once

#include "attention/long_keys/tile_scheduler.cuh"
#include "hopper/column_vector.cuh"

namespace freenorm::detail {

// One tile of queries in one head. A tile has the same split and the same `number` in every work
// tile, and a split takes its tiles in the order of their numbers.
struct alignas(16) QueryTileRef {
  int number;
  int head;
  int position;           // The position of the tile's first row.
  std::uint32_t bit_set;  // The boolean mask's, or kNoBits.
};

// A KV block in one head of k, and one split's tiles of queries that see any of its keys.
struct alignas(16) BackwardWorkTile {
  Span queries;
  Span keys;
  int head;
  int position;  // The position of the KV block's first key.
  // The tiles of queries are at these places in the boolean mask's list. With no such mask, a place
  // is a tile's index.
  int first_place;
  int places;
  int step;  // From one place to the next: 1 or -1.
  int slot;
  int rank;  // See WorkTileInfo::rank.
  int split;
  Range q_heads;  // The split's share of those that have this head of k (GQA).

  [[nodiscard]] FREENORM_DEVICE bool exists() const { return keys.length > 0; }
  [[nodiscard]] FREENORM_DEVICE HeadCoord coord(int first_key = 0) const {
    return {keys.entry, head, keys.length + position + first_key, 0};
  }

  // The number of a tile of queries, in the first of `q_heads`.
  [[nodiscard]] FREENORM_DEVICE int number_of(int tile) const {
    return (step > 0 ? tile : ceil_div(queries.length, kTileRows) - 1 - tile) * q_heads.size();
  }

  // Called by a whole warp. Calls `function(q_tile)` for each tile of queries and, within that, for
  // each of `q_heads`.
  template <class Function>
  FREENORM_DEVICE void for_each_q_tile(const LongKeysParams& params, Function function) const {
    const auto& side = params.mask.by_key;
    const int list = side.list_of(keys.entry, position);
#pragma unroll 1
    for (int place = first_place; place != first_place + places * step; place += step) {
      const MaskTile tile = side.at(list, place);
#pragma unroll 1
      for (int q_head = q_heads.begin; q_head < q_heads.end; ++q_head) {
        function(QueryTileRef{number_of(tile.index) + q_head - q_heads.begin, q_head,
                              first_position(tile.index, kTileRows),
                              side.bits_to_apply(list, tile, q_head)});
      }
    }
  }
};

// The boxes of the gradient of n go to the two warpgroups in turn.
template <int kSize>
struct GradientBoxes {
  static_assert(HeadShape<kSize>::kBoxes <= kLongWarpGroups, "A warpgroup takes at most one box.");

  static constexpr bool kIsOneEach = HeadShape<kSize>::kBoxes == kLongWarpGroups;

  static FREENORM_DEVICE bool has_one(int warpgroup, const QueryTileRef& q_tile) {
    return kIsOneEach || (q_tile.number & 1) == warpgroup;
  }
  static FREENORM_DEVICE int of(int warpgroup) { return kIsOneEach ? warpgroup : 0; }
};

// A box's columns of fp32 sums take two TMA boxes.
inline constexpr int kSumColumns = kLineBytes / sizeof(float);
inline constexpr int kSumBoxes = kBoxColumns / kSumColumns;

// What softmax needs of each query of a tile: the LSE, and the scaled dot product of grad_z with
// the attention's output. Both are negated.
struct TileTerms {
  ColumnVector<kTileRows> lse;
  ColumnVector<kTileRows> scaled_dots;
};

template <int kSize>
struct BackwardBuffers {
  // The two consumer warpgroups may be one tile apart, and a third tile is on its way.
  static constexpr int kTileStages = kSize == kLargeHead ? 3 : 4;
  static constexpr int kScoreStages = 2;

  struct Tile {
    std::byte n[HeadShape<kSize>::kTileBytes];
    std::byte grad_z[HeadShape<kSize>::kTileBytes];
  };

  alignas(kSwizzleBytes) std::byte k[HeadShape<kSize>::kKvBlockBytes];
  std::byte v[HeadShape<kSize>::kKvBlockBytes];
  Tile tiles[kTileStages];
  // The gradient of the scores has a line for each key.
  std::byte grad_scores[kScoreStages][kLongConsumerWarps][kPanelBytes];
  // Each warpgroup's part of grad_n. A warp also stores its keys' gradients through its first panel
  // here.
  std::byte grad_n[kLongWarpGroups][kSumBoxes][kBoxBytes];
  // These two are guarded by the stages of tile_pipeline.
  QueryTileRef q_tiles[kTileStages];
  TileTerms terms[kTileStages];

  // The warp that loads the tiles passes work tiles to all the other warps.
  WorkTilePipeline<BackwardWorkTile> work_tiles;
  // The consumer warps read K and V through kv_pipeline, and the tiles through tile_pipeline. A
  // work tile that no query sees does not use kv_pipeline.
  RoundRobinPipeline<1, 1> kv_pipeline;
  RoundRobinPipeline<kTileStages, 1> tile_pipeline;
  // The consumer warps both fill and read the stages of grad_scores.
  RoundRobinPipeline<kScoreStages, kScoreStages> score_pipeline;
  // Each consumer warpgroup passes grad_n to its adder.
  RoundRobinPipeline<1, 1> sum_pipelines[kLongWarpGroups];

  FREENORM_DEVICE void initialize() {
    work_tiles.initialize(kLongConsumerWarps + 1 + kLongWarpGroups);
    kv_pipeline.initialize(kLongConsumerWarps);
    tile_pipeline.initialize(kLongConsumerWarps);
    score_pipeline.initialize(kLongConsumerWarps, kLongConsumerWarps);
    for (auto& pipeline : sum_pipelines) {
      pipeline.initialize(1, kWarpsPerGroup);
    }
  }
};
static_assert(sizeof(BackwardBuffers<kLargeHead>) <= kMaxSharedBytes);

}  // namespace freenorm::detail
