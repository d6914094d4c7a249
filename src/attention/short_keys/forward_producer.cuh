// The short-KV forward kernel's producers, which load the tiles of q and the K and V that each tile
// needs.
//
// Tiles go to the warpgroups in round-robin order, whatever sequences they are from, and a
// ShortTileInfo describes each. A warpgroup has one tile in its registers and the next in a stage,
// so one more stage is free to load. K and V share a pipeline that holds two sequences.
#pragma once

#include "attention/query_pipeline.cuh"
#include "attention/short_keys/segment_source.cuh"

namespace freenorm::detail {

inline constexpr int kKeyStages = 4;

struct alignas(16) ShortTileInfo {
  int sequence;
  int row;
  // The rows left in the segment, which may be more than a tile has. Zero marks the end of the
  // tiles.
  int rows;
  std::uint32_t kv_count;  // The pipeline count of the tile's K. Its V has the next count.

  // Whether this is the warpgroup's last tile with this K and V.
  [[nodiscard]] FREENORM_DEVICE bool releases_keys() const {
    return rows <= kShortWarpGroups * kTileRows;
  }
};

using Queries = QueryPipeline<kHeadSize, kShortWarpGroups, kShortWarpGroups + 1, ShortTileInfo>;

struct ForwardStages {
  Queries::Tiles queries;
  std::byte keys[kKeyStages][kKeysBytes];
};

struct ForwardPipelines {
  Queries queries;
  RoundRobinPipeline<kKeyStages, 2 * kShortWarpGroups> keys;
  SegmentPipeline segments;

  FREENORM_DEVICE void initialize() {
    queries.initialize();
    keys.initialize(kShortWarps);
    segments.initialize(2);
  }
};

// Each public member takes a whole warp. One warp could not load both queries and keys: a warpgroup
// waits for its next tile while it still holds keys, and the next tile's keys may need those
// stages.
class ShortForwardProducer {
 public:
  FREENORM_DEVICE ShortForwardProducer(const ShortKeysParams& params, ForwardStages& stages,
                                       ForwardPipelines& pipelines, int head)
      : params_(params), stages_(stages), pipelines_(pipelines), head_(head) {}

  FREENORM_DEVICE void schedule(SegmentSource& source) {
#pragma unroll 1
    while (source.post_next(params_, pipelines_.segments, [](int) {})) {
    }
    Scheduler::leave(params_.queues);
  }

  // It releases a segment late, which tells the scheduler that the CTA will soon be idle.
  FREENORM_DEVICE void load_queries() {
    constexpr int kTilesToHideAClaim = 3;
#pragma unroll 1
    for (std::uint32_t index = 0;; ++index) {
      pipelines_.segments.wait_for(index);
      const SequenceSegment segment = as_uniform_struct(pipelines_.segments.read(index));
      if (!segment.exists()) {
        break;
      }
      const int entry = params_.schedule.sequences.batch_entry(segment.sequence);
      const int releases_at =
          segment.begin + max(segment.tiles() - kTilesToHideAClaim, 0) * kTileRows;
#pragma unroll 1
      for (int row = segment.begin; row < segment.end; row += kTileRows) {
        if (row == releases_at) {
          pipelines_.segments.release(index);
        }
        pipelines_.queries.load(count_++, params_.q, {entry, head_, row, 0}, stages_.queries,
                                {segment.sequence, row, segment.end - row, 2 * index});
      }
    }
    pipelines_.queries.close(count_);
  }

  FREENORM_DEVICE void load_keys() {
    pipelines_.segments.for_each([&](SequenceSegment segment) {
      load_matrix<Major::K>(params_.k, segment);
      load_matrix<Major::MN>(params_.v, segment);
    });
  }

 private:
  template <Major kMajor>
  FREENORM_DEVICE void load_matrix(const CUtensorMap& map, SequenceSegment segment) {
    std::byte* stage = stages_.keys[pipelines_.keys.stage_of(count_)];
    pipelines_.keys.produce(count_, kKeysBytes, [&](Barrier& full) {
      load_kv_block<kHeadSize, kMajor>(map, {segment.sequence, head_, 0, 0}, stage, full);
      pipelines_.keys.release_for((kShortWarpGroups - segment.tiles()) * kWarpsPerGroup, count_);
    });
    ++count_;
  }

  const ShortKeysParams& params_;
  ForwardStages& stages_;
  ForwardPipelines& pipelines_;
  int head_;
  std::uint32_t count_ = 0;
};

}  // namespace freenorm::detail
