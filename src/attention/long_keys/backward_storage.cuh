// The backward kernel's jobs and shared memory, and the rings through which its warps pass that on.
#pragma once

#include "attention/long_keys/tile_scheduler.cuh"
#include "hopper/column_vector.cuh"

namespace freenorm::detail {

// One tile of queries in one head. It has the same number in every job, and a job's numbers rise.
struct QueryTileRef {
  int number;
  int head;
  int position;  // Of its first row.
};

// A block of keys in one head of k, and the tiles of queries that see any of it.
struct alignas(16) BackwardWorkTile {
  Span queries;
  Span keys;
  int head;
  int position;  // Of its first key.
  QueryTileRef first;
  int q_tiles;
  int stride;  // From one tile's position to the next's.
  int slot;
  int rank;  // As in Slot.

  [[nodiscard]] FREENORM_DEVICE bool exists() const { return keys.length > 0; }
  [[nodiscard]] FREENORM_DEVICE HeadCoord coord(int first_key = 0) const {
    return {keys.entry, head, keys.length + position + first_key, 0};
  }

  // Calls `function(q_tile)`: for each tile, the heads of q that share this one.
  template <class Function>
  FREENORM_DEVICE void for_each_q_tile(int q_heads_per_kv_head, Function function) const {
#pragma unroll 1
    for (QueryTileRef q_tile = first; q_tile.number < first.number + q_tiles; ++q_tile.number) {
      function(q_tile);
      if (++q_tile.head == first.head + q_heads_per_kv_head) {
        q_tile.head = first.head;
        q_tile.position += stride;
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

// A box of fp32 sums is two of the copy engine's.
inline constexpr int kSumColumns = kLineBytes / sizeof(float);
inline constexpr int kSumBoxes = kBoxColumns / kSumColumns;

// What softmax needs of each query of a tile, both negated.
struct TileTerms {
  ColumnVector<kTileRows> lse;
  ColumnVector<kTileRows> scaled_dots;
};

template <int kSize>
struct BackwardBuffers {
  // The warpgroups may be up to a step apart, and a third tile is on its way.
  static constexpr int kTileStages = kSize == kLargeHead ? 3 : 4;
  static constexpr int kScoreStages = 2;

  struct Tile {
    std::byte n[HeadShape<kSize>::kTileBytes];
    std::byte grad_z[HeadShape<kSize>::kTileBytes];
  };

  alignas(kSwizzleBytes) std::byte k[HeadShape<kSize>::kKvBlockBytes];
  std::byte v[HeadShape<kSize>::kKvBlockBytes];
  Tile tiles[kTileStages];
  std::byte grad_scores[kScoreStages][kLongConsumerWarps]
                       [kPanelBytes];  // With a line for each key.
  // Each warp also stores its keys' gradients through its first panel here.
  std::byte grad_n[kLongWarpGroups][kSumBoxes][kBoxBytes];
  TileTerms terms[kTileStages];  // These belong to the tiles' stages.

  WorkPipeline<BackwardWorkTile>
      work_tiles;  // From the warp that loads the tiles to all the others.
  // The computing warps consume these two. Only jobs with steps have a turn at the first.
  RoundRobinPipeline<1, 1> kv_pipeline;
  RoundRobinPipeline<kTileStages, 1> tile_pipeline;
  // They both produce and consume this.
  RoundRobinPipeline<kScoreStages, kScoreStages> score_pipeline;
  // From each warpgroup to its adder.
  RoundRobinPipeline<1, 1> sum_pipelines[kLongWarpGroups];

  FREENORM_DEVICE void initialize() {
    work_tiles.stages.initialize(kLongConsumerWarps + 1 + kLongWarpGroups);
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
