// Adds a residual to a finished tile, and stores the sum.
//
// The residual comes through the pipeline in slabs. The sum overwrites it there, rounded once,
// straight from the accumulator. Issuing a tile of stores blocks a warp for over a thousand cycles,
// so the helper warp does that.
#pragma once

#include "gemm/epilogue_ops/residual_stream_params.h"
#include "gemm/epilogue_ops/slabs.cuh"
#include "hopper/elect.cuh"

namespace freenorm::detail {

// An epilogue's streams share one of these.
template <TileShape kTile>
struct StreamBarriers {
  // Each consumer warp arrives; the helper waits. Guards storing the part of a sum that is in the
  // stage. It is the helper that releases the stage, so the barrier cannot run a phase ahead.
  Barrier sum_written[kTile.stages()];

  // Called by the consumers.
  FREENORM_DEVICE void prepare() {
    if (threadIdx.x == 0) {
      for (Barrier& barrier : sum_written) {
        barrier.init(kTile.consumer_warps());
      }
    }
  }
};

template <TileShape kTile, class Element>
FREENORM_DEVICE SlabLayout slabs_of(const ResidualStreamParams& stream) {
  constexpr SlabLayout kWide = SlabLayout::of<float>(kTile, kTile.columns);
  constexpr SlabLayout kNarrow = SlabLayout::of<Element>(kTile, kTile.columns);
  return stream.is_fp32 ? kWide : kNarrow;
}

// The producer's side of a stream, and the consumers'.
template <TileShape kTile, class Element>
class ResidualStream {
 public:
  using Storage = StreamBarriers<kTile>;

  FREENORM_DEVICE ResidualStream(const ResidualStreamParams& params, Storage& storage,
                                 Pipeline& pipeline, int warp)
      : params_(params), storage_(storage), pipeline_(pipeline), warp_(warp) {}

  [[nodiscard]] FREENORM_DEVICE bool active() const { return params_.is_active(); }

  // Called by the producer. Without a residual, the stages only make room for the sum.
  FREENORM_DEVICE void load(TileCoord tile) const {
    if (active()) {
      slabs_of<kTile, Element>(params_).load(pipeline_, params_.residual, tile,
                                             params_.adds_residual);
    }
  }

  // Called by a consumer warp.
  FREENORM_DEVICE void apply(Accumulator<kTile.columns>& tile) const {
    if (active()) {
      params_.is_fp32 ? apply_as<float>(tile) : apply_as<Element>(tile);
    }
  }

  // Called by a consumer warp, if the sum is stored and has this type. The sum is of
  // `finish(strip, first_group)`, and the tile stays as it is.
  template <class Stored, class Finish>
  FREENORM_DEVICE void store_finished(Accumulator<kTile.columns>& tile, Finish finish) const {
    in_stages<Stored>(tile, [&](auto for_each_strip_in_stage) FREENORM_INLINE_LAMBDA {
      for_each_strip_in_stage([&](auto panel, const Strip& strip, int at, int group) {
        Strip sum = finish(strip, group);
        if (std::is_same_v<Stored, float> && params_.adds_residual) {
          panel.add_to(sum, at);
        }
        panel.write(sum, at);
      });
    });
  }

 private:
  template <class Stored>
  FREENORM_DEVICE void apply_as(Accumulator<kTile.columns>& tile) const {
    in_stages<Stored>(tile, [&](auto for_each_strip_in_stage) FREENORM_INLINE_LAMBDA {
      if (params_.adds_residual) {
        for_each_strip_in_stage(
            [](auto panel, Strip& strip, int at, int) { panel.add_to(strip, at); });
      }
      if (params_.stores_sum) {
        for_each_strip_in_stage(
            [](auto panel, Strip& strip, int at, int) { panel.write(strip, at); });
      }
    });
  }

  // Works a stage at a time, so that one stage is being stored while the next is added. `work` gets
  // a loop that calls `function(panel, strip, the strip's group in the panel, and in the tile)`.
  template <class Stored, class Work>
  FREENORM_DEVICE void in_stages(Accumulator<kTile.columns>& tile, Work work) const {
    using Panels = StagePanels<kTile, Stored>;
    Panels::for_each_stage([&](int first) FREENORM_INLINE_LAMBDA {
      const Panels panels(pipeline_.consumer_wait(), warp_, first);
      work([&](auto function) {
        for_each_strip(tile, [&](Strip& strip, int group) {
          if (panels.has(group)) {
            function(panels.panel(group), strip, panels.place(group), group);
          }
        });
      });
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
};

// The helper warp's side of an epilogue's streams. It follows the pipeline, stores the sums, and
// releases their stages on the consumers' behalf.
template <TileShape kTile, class Element>
class SumStorer {
 public:
  FREENORM_DEVICE SumStorer(StreamBarriers<kTile>& barriers, Pipeline& pipeline)
      : barriers_(barriers), pipeline_(pipeline) {}

  // For each tile, this comes first, and then `follow` for each stream.
  FREENORM_DEVICE void skip_operands(int k_blocks) const { pipeline_.skip(k_blocks); }

  FREENORM_DEVICE void follow(const ResidualStreamParams& stream, TileCoord tile) {
    if (!stream.is_active()) {
      return;
    }
    const SlabLayout slabs = slabs_of<kTile, Element>(stream);
    slabs.for_each_stage([&](int first, int count) {
      pipeline_.skip(1);
      if (!stream.stores_sum) {
        return;
      }
      const int stage = pipeline_.latest();
      wait("a written sum", barriers_.sum_written[stage], phases_ >> stage & 1);
      phases_ ^= 1U << stage;
      issue_tma_stores([&] {
#pragma unroll 1
        for (int i = 0; i < count; ++i) {
          const std::byte* slab = pipeline_.data(stage) + i * slabs.bytes;
          tma_store(stream.sums[0], slabs.coord(tile, first + i), slab);
          if (stream.stores_sum_twice) {
            tma_store(stream.sums[1], slabs.coord(tile, first + i), slab);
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
  StreamBarriers<kTile>& barriers_;
  Pipeline& pipeline_;
  std::uint32_t phases_ = 0;  // The phase of sum_written, in one bit for each stage.
};

}  // namespace freenorm::detail
