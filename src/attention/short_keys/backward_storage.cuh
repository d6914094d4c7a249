// The backward kernel's shared memory, and the barriers through which its warpgroups pass it on.
#pragma once

#include "attention/head_norms.cuh"
#include "attention/short_keys/column_totals.cuh"
#include "attention/short_keys/segment_source.cuh"
#include "hopper/pipeline.cuh"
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
  SegmentTag tag;

  [[nodiscard]] FREENORM_DEVICE int first_key() const { return tag.kv_block() * kKvBlockKeys; }

  // What does not depend on the keys goes with the first of them: both residuals, and the gradient
  // of the post-norm's gain.
  [[nodiscard]] FREENORM_DEVICE bool has_first_keys() const { return tag.kv_block() == 0; }

  [[nodiscard]] FREENORM_DEVICE BackwardTileInfo next() const {
    return {sequence, row + kTileRows, rows - kTileRows, tag.continued()};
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
  SegmentSource source;
  int ticket;
  BackwardExchange::Mailbox mailbox;
  HeadNormStorage<kHeadSize> norms;
  ColumnTotals<kBoxColumns> grad_pre_gain[kKeyWarps];
  ColumnTotals<kBoxColumns> grad_pre_bias[kKeyWarps];
  ColumnTotals<kBoxColumns> grad_post_gain[kWarpsPerGroup][kHeadBoxes];

  SegmentPipeline segments;  // The preparing warps read it.
  // Guards k and v together, and is used once for each segment. The key warps are the consumers.
  RoundRobinPipeline<1, 1> keys;
  // The preparing warps wait for a stage to be full, and the key warps release it. In between, each
  // preparing warp arrives at `prepared`, and the key warps wait there. That guards the key warps'
  // use of the stage.
  PipelineBarriers<kTileStages> stage_barriers;
  Barrier prepared[kTileStages];

  FREENORM_DEVICE void initialize() {
    segments.initialize(kWarpsPerGroup);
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

// Where a warp adds its partial sums of a parameter's gradient, for one head of a slice.
class ParameterPart {
 public:
  FREENORM_DEVICE ParameterPart(const ShortKeysParams& params, int slice, int head, int warp)
      : pitch_(params.heads * kHeadSize),
        offset_((slice * kWarpsPerGroup + warp % kWarpsPerGroup) * pitch_ + head * kHeadSize) {}

  // A whole warp calls each member, which does nothing if `parts` is null. This one is for the part
  // of warp 0, and clears the other warps' too.
  FREENORM_DEVICE void clear_all_warps(float* parts) const {
    static_assert(kHeadSize * sizeof(float) == kWarpSize * sizeof(float4));
#pragma unroll 1
    for (int warp = 0; parts != nullptr && warp < kWarpsPerGroup; ++warp) {
      reinterpret_cast<float4*>(parts + offset_ + warp * pitch_)[fresh_lane_index()] = {};
    }
  }

  FREENORM_DEVICE void take(ColumnTotals<kBoxColumns>& totals, int box, float* parts) const {
    if (parts != nullptr) {
      totals.move_to(parts + offset_ + box * kBoxColumns);
    }
  }

 private:
  int pitch_;
  int offset_;
};

// The SegmentSource's `on_slice`.
FREENORM_DEVICE auto clearing_parts(const ShortKeysParams& params, const ShortKeysGradients& grads,
                                    int head) {
  return [&params, &grads, head](int slice) {
    const ParameterPart part(params, slice, head, 0);
    part.clear_all_warps(grads.pre_gain_parts);
    part.clear_all_warps(grads.pre_bias_parts);
    part.clear_all_warps(grads.post_gain_parts);
  };
}

}  // namespace freenorm::detail
