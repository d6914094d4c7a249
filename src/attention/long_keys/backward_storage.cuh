// The backward kernel's jobs and shared memory, and the rings through which its warps pass that on.
#pragma once

#include "attention/long_keys/tile_scheduler.cuh"
#include "hopper/column_vector.cuh"

namespace freenorm::detail {

// One tile of queries in one head. It has the same number in every job, and a job's numbers rise.
struct Step {
  int number;
  int head;
  int position;  // Of its first row.
};

// A block of keys in one head of k, and the tiles of queries that see any of it.
struct alignas(16) BlockJob {
  Span queries;
  Span keys;
  int head;
  int position;  // Of its first key.
  Step first;
  int steps;
  int stride;  // From one tile's position to the next's.
  int slot;
  int rank;  // As in Slot.

  [[nodiscard]] FREENORM_DEVICE bool exists() const { return keys.length > 0; }
  [[nodiscard]] FREENORM_DEVICE HeadCoord coord(int first_key = 0) const {
    return {keys.entry, head, keys.length + position + first_key, 0};
  }

  // Calls `function(step)`: for each tile, the heads of q that share this one.
  template <class Function>
  FREENORM_DEVICE void for_each_step(int shared_heads, Function function) const {
#pragma unroll 1
    for (Step step = first; step.number < first.number + steps; ++step.number) {
      function(step);
      if (++step.head == first.head + shared_heads) {
        step.head = first.head;
        step.position += stride;
      }
    }
  }
};

// The boxes of the gradient of n go to the two warpgroups in turn.
template <int kSize>
struct GradientBoxes {
  static constexpr bool kIsOneEach = HeadShape<kSize>::kBoxes == kJobGroups;

  static FREENORM_DEVICE bool has_one(int group, const Step& step) {
    return kIsOneEach || (step.number & 1) == group;
  }
  static FREENORM_DEVICE int of(int group) { return kIsOneEach ? group : 0; }
};

// A box of fp32 sums is two of the copy engine's.
inline constexpr int kSumColumns = kLineBytes / sizeof(float);
inline constexpr int kSumBoxes = kBoxEdge / kSumColumns;

// What softmax needs of each query of a tile, both negated.
struct TileTerms {
  ColumnVector<kTileRows> log_sums;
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

  alignas(kSwizzleBytes) std::byte k[HeadShape<kSize>::kBlockBytes];
  std::byte v[HeadShape<kSize>::kBlockBytes];
  Tile tiles[kTileStages];
  std::byte grad_scores[kScoreStages][kJobWarps][kPanelBytes];  // With a line for each key.
  // Each warp also stores its keys' gradients through its first panel here.
  std::byte grad_n[kJobGroups][kSumBoxes][kBoxBytes];
  TileTerms terms[kTileStages];  // These belong to the tiles' stages.

  WorkPipeline<BlockJob> jobs;  // From the warp that loads the tiles to all the others.
  // The computing warps consume these two. Only jobs with steps have a turn at the first.
  RoundRobinPipeline<1, 1> kv_pipeline;
  RoundRobinPipeline<kTileStages, 1> tile_pipeline;
  // They both produce and consume this.
  RoundRobinPipeline<kScoreStages, kScoreStages> score_pipeline;
  // From each warpgroup to its adder.
  RoundRobinPipeline<1, 1> sum_pipelines[kJobGroups];

  FREENORM_DEVICE void initialize() {
    jobs.stages.initialize(kJobWarps + 1 + kJobGroups);
    kv_pipeline.initialize(kJobWarps);
    tile_pipeline.initialize(kJobWarps);
    score_pipeline.initialize(kJobWarps, kJobWarps);
    for (auto& pipeline : sum_pipelines) {
      pipeline.initialize(1, kWarpsPerGroup);
    }
  }
};
static_assert(sizeof(BackwardBuffers<kLargeHead>) <= kMaxSharedBytes);

}  // namespace freenorm::detail
