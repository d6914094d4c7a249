// Brings each tile's column terms into shared memory, a tile ahead of their use.
#pragma once

#include "gemm/loader.cuh"
#include "hopper/column_vector.cuh"
#include "norm/column_terms.h"

namespace freenorm::detail {

// The terms have a pipeline of their own, from the helper warp to the consumers.
template <TileShape kTile>
class TermPipeline {
  static constexpr int kStages = 2;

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
        barriers.initialize(kTile.consumer_warps(), 1);
      }
    }
  };

  // A CTA that `keeps_column` needs only the first tile's terms.
  FREENORM_DEVICE TermPipeline(Storage& storage, bool keeps_column)
      : pipeline_({storage.stages, kStages, sizeof(Terms)}, storage.barriers,
                  Sharers::only_this_cta()),
        keeps_column_(keeps_column) {}

  // Called by the helper warp. The `kSources` share the tile's columns evenly.
  template <int kSources = 1>
  FREENORM_DEVICE void load(const ColumnTerms* sources, int first_column) {
    constexpr int kColumns = kTile.columns / kSources;
    if (has_the_next()) {
      return;
    }
    pipeline_.fill([&](std::byte* stage) {
      Terms& terms = *reinterpret_cast<Terms*>(stage);
#pragma unroll 1
      for (int i = 0; i < kSources; ++i) {
        terms.sum.template part<kColumns>(i).load(sources[i].sum, first_column);
        terms.scale.template part<kColumns>(i).load(sources[i].scale, first_column);
        terms.offset.template part<kColumns>(i).load(sources[i].offset, first_column);
      }
    });
  }

  // Called by a consumer warp. Calls `function(terms)` with the next tile's terms.
  template <class Function>
  FREENORM_DEVICE void use(Function function) {
    function(*reinterpret_cast<const Terms*>(has_the_next() ? pipeline_.data(0)
                                                            : pipeline_.consumer_wait()));
    __syncwarp();
    pipeline_.consumer_release(pipeline_.latest(), !keeps_column_);
    __syncwarp();  // Lets the lanes rejoin here. See elect_one.
  }

 private:
  [[nodiscard]] FREENORM_DEVICE bool has_the_next() const {
    return keeps_column_ && pipeline_.latest() == 0;
  }

  Pipeline pipeline_;
  bool keeps_column_;
};

}  // namespace freenorm::detail
