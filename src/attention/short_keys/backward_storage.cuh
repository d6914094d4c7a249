// The backward kernel's shared memory, and the barriers through which its warpgroups pass it on.
#pragma once

#include "attention/head_norms.cuh"
#include "attention/short_keys/column_totals.cuh"
#include "attention/short_keys/params.h"
#include "hopper/pipeline.cuh"
#include "hopper/round_robin_pipeline.cuh"
#include "norm/fragment_norm.cuh"
#include "norm/row_exchange.cuh"
#include "norm/strip_gradient.cuh"

namespace freenorm::detail {

// The first two warpgroups, the key warps, own 64 keys each. The last warpgroup prepares the rows
// for them, a tile ahead.
inline constexpr int kKeyWarps = kKeyBoxes * kWarpsPerGroup;
inline constexpr int kTileStages = 2;

using BackwardExchange = RowExchange<kShortRows, kHeadSize, 2>;

// A tile's rows of one head. Rows past the end of the sequence are zero, but for n's bias.
struct TileStage {
  std::byte q[kTileBytes];
  std::byte grad_output[kTileBytes];
  // The gradient of the post-norm's input. The post-norm's normalized rows land here first.
  std::byte grad_z[kTileBytes];
  std::byte n[kTileBytes];  // The pre-norm's output.
};

struct alignas(16) BackwardTileInfo {
  int sequence;
  int row;
  // The rows left in the segment, which may be more than a tile has. Zero marks the end of the
  // tiles.
  int rows;
  std::uint32_t starts_segment : 1;
  // starts_sequence and ends_sequence describe the segment, and not the tile.
  std::uint32_t starts_sequence : 1;
  std::uint32_t ends_sequence : 1;

  [[nodiscard]] FREENORM_DEVICE BackwardTileInfo next() const {
    return {sequence, row + kTileRows, rows - kTileRows, false, starts_sequence, ends_sequence};
  }
};

struct BackwardStorage {
  // In k and in v, the boxes of one half of the columns are adjacent.
  alignas(kSwizzleBytes) std::byte k[kKeysBytes];
  std::byte v[kKeysBytes];
  TileStage stages[kTileStages];
  // The scores' gradient, with a line for each key. Each warp then stores results through its part.
  std::byte grad_scores[kKeyWarps][kPanelBytes];

  // tile_infos and scalings are guarded by the barriers of their stage.
  BackwardTileInfo tile_infos[kTileStages];
  RowScaling scalings[kTileStages][kTileRows];
  GradientSums half_sums[kKeyBoxes][kTileRows];
  WorkRange work_range;
  BackwardExchange::Mailbox mailbox;
  HeadNormStorage<kHeadSize> norms;
  ColumnTotals<kBoxColumns> grad_pre_gain[kKeyWarps];
  ColumnTotals<kBoxColumns> grad_pre_bias[kKeyWarps];
  ColumnTotals<kBoxColumns> grad_post_gain[kWarpsPerGroup][kHeadBoxes];

  // Guards k and v together, and is used once for each segment. The key warps are the consumers.
  RoundRobinPipeline<1, 1> keys;
  // The preparing warps wait for a stage to be full, and the key warps release it. In between, each
  // preparing warp arrives at `prepared`, and the key warps wait there. That guards the key warps'
  // use of the stage.
  PipelineBarriers<kTileStages> stage_barriers;
  Barrier prepared[kTileStages];

  FREENORM_DEVICE void initialize() {
    keys.initialize(kKeyWarps);
    stage_barriers.initialize(kKeyWarps, 1);
    for (Barrier& barrier : prepared) {
      barrier.init(kWarpsPerGroup);
    }
  }

  FREENORM_DEVICE Pipeline tile_pipeline() {
    return {{stages, kTileStages, sizeof(TileStage)}, stage_barriers, Sharers::only_this_cta()};
  }
};
static_assert(sizeof(BackwardStorage) <= kMaxSharedBytes);

// Where a warp writes its partial sums of a parameter's gradient, for the CTA's head.
FREENORM_DEVICE float* parameter_part(float* parts, int warp) {
  return parts + (warp % kWarpsPerGroup * gridDim.x + blockIdx.x) * kHeadSize;
}

}  // namespace freenorm::detail
