// Adds a residual to a finished tile, and stores the sum.
//
// The residual comes through the pipeline in slabs. The sum overwrites it there, rounded once,
// straight from the accumulator. Issuing a tile of stores blocks a warp for over a thousand cycles,
// so the helper warp does that.
#pragma once

#include "gemm/epilogue_ops/residual_stream_params.h"
#include "gemm/epilogue_ops/slabs.cuh"

namespace freenorm::detail {

template <TileShape kTile, class Element>
class ResidualStream {
 public:
  struct Storage {
    // Each consumer warp arrives; the helper waits. Guards storing the part of a sum that is in the
    // stage. It is the helper that releases the stage, so the barrier cannot run a phase ahead.
    Barrier sum_written[kTile.stages()];
  };

  FREENORM_DEVICE ResidualStream(const ResidualStreamParams& params, Storage& storage,
                                 Pipeline& pipeline, int warp)
      : params_(params), storage_(storage), pipeline_(pipeline), warp_(warp) {}

  // Called by the consumers.
  FREENORM_DEVICE void prepare() const {
    if (threadIdx.x == 0) {
      for (Barrier& barrier : storage_.sum_written) {
        barrier.init(kTile.consumer_warps());
      }
    }
  }

  [[nodiscard]] FREENORM_DEVICE bool active() const {
    return params_.adds_residual || params_.stores_sum;
  }

  [[nodiscard]] FREENORM_DEVICE bool stores_sum() const { return params_.stores_sum; }

  // Called by the producer. Without a residual, the stages only make room for the sum.
  FREENORM_DEVICE void load(TileCoord tile) const {
    if (active()) {
      layout().load(pipeline_, params_.residual, tile, params_.adds_residual);
    }
  }

  // Called by a consumer warp.
  FREENORM_DEVICE void apply(Accumulator<kTile.columns>& tile) const {
    if (active()) {
      params_.is_fp32 ? apply_as<float>(tile) : apply_as<Element>(tile);
    }
  }

  // Called by the helper warp, if the sum is stored. Follows the pipeline past a tile of
  // `k_blocks`, stores its sum, and releases the sum's stages on the consumers' behalf.
  FREENORM_DEVICE void store(TileCoord tile, int k_blocks) {
    pipeline_.skip(k_blocks);
    const SlabLayout slabs = layout();
    slabs.for_each_stage([&](int first, int count) {
      pipeline_.skip(1);
      const int stage = pipeline_.latest();
      wait("a written sum", storage_.sum_written[stage], sum_phases_ >> stage & 1);
      sum_phases_ ^= 1U << stage;
      issue_tma_stores([&] {
#pragma unroll 1
        for (int i = 0; i < count; ++i) {
          const std::byte* slab = pipeline_.data(stage) + i * slabs.bytes;
          tma_store(params_.sums[0], slabs.coord(tile, first + i), slab);
          if (params_.stores_sum_twice) {
            tma_store(params_.sums[1], slabs.coord(tile, first + i), slab);
          }
        }
      });
      tma_store_wait();
      for (int warp = 0; warp < kTile.consumer_warps(); ++warp) {
        pipeline_.consumer_release(stage);
      }
    });
  }

 private:
  [[nodiscard]] FREENORM_DEVICE SlabLayout layout() const {
    constexpr SlabLayout kWide = SlabLayout::of<float>(kTile, kTile.columns);
    constexpr SlabLayout kNarrow = SlabLayout::of<Element>(kTile, kTile.columns);
    return params_.is_fp32 ? kWide : kNarrow;
  }

  // Works a stage at a time, so that one stage is being stored while the next is added.
  template <class Stored>
  FREENORM_DEVICE void apply_as(Accumulator<kTile.columns>& tile) const {
    using Panels = StagePanels<kTile, Stored>;
    Panels::for_each_stage([&](int first) FREENORM_INLINE_LAMBDA {
      const Panels panels(pipeline_.consumer_wait(), warp_, first);
      const auto for_each_strip_in_stage = [&](auto function) {
        for_each_strip(tile, [&](Strip& strip, int group) {
          if (panels.has(group)) {
            function(panels.panel(group), strip, panels.place(group));
          }
        });
      };
      if (params_.adds_residual) {
        for_each_strip_in_stage([](auto panel, Strip& strip, int at) { panel.add_to(strip, at); });
      }
      if (params_.stores_sum) {
        for_each_strip_in_stage([](auto panel, Strip& strip, int at) { panel.write(strip, at); });
      }
      tma_store_fence();  // TMA will next store the sum, or else refill the stage.
      if (params_.stores_sum) {
        elect_one([&] { storage_.sum_written[pipeline_.latest()].arrive(); });
      } else {
        pipeline_.consumer_release(pipeline_.latest());
      }
    });
  }

  const ResidualStreamParams& params_;
  Storage& storage_;
  Pipeline& pipeline_;
  int warp_;
  std::uint32_t sum_phases_ = 0;  // The phase of sum_written, in one bit for each stage.
};

}  // namespace freenorm::detail
