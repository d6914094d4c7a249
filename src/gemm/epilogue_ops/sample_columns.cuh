// Brings the vectors of a tile's samples into shared memory, ahead of their use.
#pragma once

#include "gemm/loader.cuh"
#include "hopper/column_vector.cuh"
#include "norm/branch_params.h"

namespace freenorm::detail {

// A pipeline of one stage, from the helper warp to the consumers. No sample is shorter than a tile,
// so a tile has at most two. The CTA keeps to one column of tiles.
template <TileShape kTile, int kVectors>
class SampleColumns {
  using Vector = ColumnVector<kTile.columns>;

 public:
  struct Storage {
    // [0] belongs to the sample before the boundary, and [1] to the sample from there on.
    Vector vectors[kVectors][2];
    PipelineBarriers<1> barriers;
    int boundary;  // A row of the tile. It is not positive if the tile has only one sample.
  };

  // One of the vectors, as the lane's two rows have it.
  struct LaneVector {
    PerRow<const Vector*> rows;

    // Sets each element to `combine(element, value)`.
    template <class Combine>
    FREENORM_DEVICE void apply(Strip& strip, int first_group, Combine combine) const {
#pragma unroll
      for (int own = 0; own < kHalves; ++own) {
        rows.half[own]->apply(strip, first_group, [&](float element, float value, int half) {
          return half == own ? combine(element, value) : element;
        });
      }
    }
  };

  // Each vector is `offset` plus the row of `vectors`, if that is present.
  struct Source {
    const SampleVectors& vectors;
    float offset;
  };

  FREENORM_DEVICE SampleColumns(Storage& storage, int warp)
      : storage_(storage),
        pipeline_({storage.vectors, 1, 0}, storage.barriers, Sharers::only_this_cta()),
        warp_(warp) {}

  // Called by the consumers.
  FREENORM_DEVICE void prepare() const {
    if (threadIdx.x == 0) {
      storage_.barriers.initialize(kTile.consumer_warps(), 1);
    }
  }

  // Called by the helper warp. `source_of(index)` returns each vector's Source.
  template <class SourceOf>
  FREENORM_DEVICE void load(SampleRows rows, TileCoord tile, SourceOf source_of) {
    const int last_start = rows.start_of_sample(tile.row + kTile.rows - 1);
    const int boundary = last_start - tile.row;
    const bool is_last_loaded = std::exchange(last_start_, last_start) == last_start;
    pipeline_.fill([&](std::byte*) {
      storage_.boundary = boundary;
#pragma unroll 1
      for (int side = boundary > 0 ? 0 : 1; side < (is_last_loaded ? 1 : 2); ++side) {
        const int row = side == 0 ? tile.row : last_start;
#pragma unroll 1
        for (int index = 0; index < kVectors; ++index) {
          load(storage_.vectors[index][side], source_of(index), row, tile.column);
        }
      }
    });
  }

  // A consumer warp calls `wait` and `release` once for each tile, and `vector` in between.
  FREENORM_DEVICE void wait() { pipeline_.consumer_wait(); }

  [[nodiscard]] FREENORM_DEVICE LaneVector vector(int index) const {
    const int past_boundary =
        warp_ * kWarpRows + fresh_lane_index() / kQuadSize - storage_.boundary;
    const auto of_half = [&](int half) {
      return &storage_.vectors[index][past_boundary + half * (kWarpRows / kHalves) >= 0 ? 1 : 0];
    };
    return {{of_half(0), of_half(1)}};
  }

  FREENORM_DEVICE void release() const { pipeline_.release_from_warp(); }

 private:
  static FREENORM_DEVICE void load(Vector& vector, Source source, int row, int column) {
    ConstVector values = source.vectors.of_row(row);
    if (values.size == 1) {
      source.offset += element_or(std::exchange(values, {}), 0, 0);
    }
    vector.load(values, opaque(column), source.offset);
  }

  Storage& storage_;
  Pipeline pipeline_;
  int warp_;
  int last_start_ = -1;  // The helper's: the first row of the sample whose vectors are in [1].
};

}  // namespace freenorm::detail
