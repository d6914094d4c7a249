// Brings each tile's column terms into shared memory, a tile ahead of their use.
#pragma once

#include "gemm/epilogue.cuh"
#include "hopper/column_vector.cuh"
#include "norm/column_terms.h"

namespace freenorm::detail {

// The terms have a pipeline of their own, from the helper warp to the consumers. Consecutive tiles
// with the same columns share a stage. Under ping-pong, each warpgroup has a stage to itself, which
// is filled for every tile.
template <TileShape kTile>
class TermPipeline {
  static constexpr int kStages = 2;
  static_assert(!kTile.is_ping_pong || kStages == kTile.consumer_warpgroups());

 public:
  struct Terms {
    ColumnVector<kTile.columns> sum;
    ColumnVector<kTile.columns> scale;
    ColumnVector<kTile.columns> offset;
  };

  struct Storage {
    Terms stages[kStages];
    PipelineBarriers<kStages> barriers;

    // Called by the consumers.
    FREENORM_DEVICE void prepare() {
      if (threadIdx.x == 0) {
        barriers.initialize(kTile.sharing_warps(), 1);
      }
    }
  };

  FREENORM_DEVICE TermPipeline(Storage& storage, int warp)
      : pipeline_({storage.stages, kStages, sizeof(Terms)}, storage.barriers,
                  Sharers::only_this_cta()) {
    if (kTile.is_ping_pong && warp / kWarpsPerGroup == 1) {
      pipeline_.skip(1);
    }
  }

  // Called by the helper warp. The `kSources` share the tile's columns evenly.
  template <int kSources = 1>
  FREENORM_DEVICE void load(const ColumnTerms* sources, TilePlace place) {
    constexpr int kColumns = kTile.columns / kSources;
    if (!kTile.is_ping_pong && !place.has_new_columns()) {
      return;
    }
    pipeline_.fill([&](std::byte* stage) {
      Terms& terms = *reinterpret_cast<Terms*>(stage);
#pragma unroll 1
      for (int i = 0; i < kSources; ++i) {
        terms.sum.template part<kColumns>(i).load(sources[i].sum, place.column);
        terms.scale.template part<kColumns>(i).load(sources[i].scale, place.column);
        terms.offset.template part<kColumns>(i).load(sources[i].offset, place.column);
      }
    });
  }

  // The same for the tile's own linear or, with a gate, for both linears.
  FREENORM_DEVICE void load_linears(const ColumnTerms* linears, TilePlace place, bool is_gated) {
    is_gated ? load<2>(linears, place) : load(&linears[place.linear], place);
  }

  // Called by a consumer warp. Calls `function(terms)` with the terms of its rows.
  template <class Function>
  FREENORM_DEVICE void use(const WarpRows& rows, Function function) {
    if (rows.begins_columns) {
      pipeline_.consumer_wait();
    }
    function(*reinterpret_cast<const Terms*>(pipeline_.data(pipeline_.latest())));
    pipeline_.release_from_warp(rows.ends_columns);
    if (kTile.is_ping_pong && rows.ends_columns) {
      pipeline_.skip(1);
    }
  }

 private:
  Pipeline pipeline_;
};

}  // namespace freenorm::detail
