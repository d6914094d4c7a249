// Adds a residual to a finished tile, and stores the sum.
//
// The residual follows the tile's operands through the ring, so it needs no shared memory of its
// own. The sum overwrites it there, rounded once, straight from the accumulator. Issuing a tile of
// stores blocks a warp for over a thousand cycles, so the helper warp does that.
#pragma once

#include "gemm/loader.cuh"
#include "gemm/residual_stream_params.h"
#include "hopper/panel.cuh"

namespace freenorm::detail {

template <TileShape kTile, class Element>
class ResidualStream {
 public:
  struct Storage {
    // Each consumer warp arrives; the helper waits. Guards storing the part of a sum that is in the
    // stage. It is the helper that releases the stage, so this cannot run a phase ahead.
    Barrier sum_written[kTile.stages()];
  };

  FREENORM_DEVICE ResidualStream(const ResidualStreamParams& params, Storage& storage,
                                 StageRing& ring, int warp)
      : params_(params), storage_(storage), ring_(ring), warp_(warp) {}

  // For the consumers.
  FREENORM_DEVICE void prepare() const {
    if (threadIdx.x < kTile.stages()) {
      storage_.sum_written[threadIdx.x].init(kTile.consumer_warps());
    }
  }

  [[nodiscard]] FREENORM_DEVICE bool active() const {
    return params_.adds_residual || params_.stores_sum;
  }

  [[nodiscard]] FREENORM_DEVICE bool stores_sum() const { return params_.stores_sum; }

  // For the producer. Without a residual, the stages only make room for the sum.
  FREENORM_DEVICE void load(Corner tile) const {
    if (!active()) {
      return;
    }
    for_each_stage([&](int first, int count) {
      const int loads = params_.adds_residual ? count : 0;
      const Stage stage = ring_.acquire(loads * kSlabBytes);
#pragma unroll 1
      for (int i = 0; i < loads; ++i) {
        load_box(params_.residual, slab_corner(tile, first + i), stage.data + i * kSlabBytes,
                 *stage.full);
      }
    });
  }

  // For a consumer warp.
  FREENORM_DEVICE void apply(Accumulator<kTile.columns>& tile) const {
    if (active()) {
      params_.is_fp32 ? apply_as<float>(tile) : apply_as<Element>(tile);
    }
  }

  // For the helper warp, if the sum is stored: follows the ring past a tile of `blocks`, stores its
  // sum, and releases the sum's stages on the consumers' behalf.
  FREENORM_DEVICE void store(Corner tile, int blocks) {
    ring_.skip(blocks);
    for_each_stage([&](int first, int count) {
      ring_.skip(1);
      const int stage = ring_.latest();
      wait("a written sum", storage_.sum_written[stage], sum_parities_ >> stage & 1);
      sum_parities_ ^= 1U << stage;
      issue_stores([&] {
#pragma unroll 1
        for (int i = 0; i < count; ++i) {
          store_box(params_.sum, slab_corner(tile, first + i), ring_.data(stage) + i * kSlabBytes);
        }
      });
      wait_for_stores();
      for (int warp = 0; warp < kTile.consumer_warps(); ++warp) {
        ring_.release(stage);
      }
    });
  }

 private:
  // A slab is one panel for each consumer warp.
  static constexpr int kSlabBytes = kTile.consumer_warps() * kPanelBytes;

  // A tile's slabs take as few stages as they can, and share them evenly.
  template <class Stored>
  struct Slabs {
    static constexpr int kCount = kTile.columns / Panel<Stored>::kColumns;
    static constexpr int kPerStage =
        ceil_div(kCount, ceil_div(kCount, kTile.stage_bytes() / kSlabBytes));
  };

  // Calls `function(first_slab, slabs)`.
  template <class Function>
  FREENORM_DEVICE void for_each_stage(Function function) const {
    const int total = params_.is_fp32 ? Slabs<float>::kCount : Slabs<Element>::kCount;
    const int each = params_.is_fp32 ? Slabs<float>::kPerStage : Slabs<Element>::kPerStage;
#pragma unroll 1
    for (int first = 0; first < total; first += each) {
      function(first, min(total - first, each));
    }
  }

  [[nodiscard]] FREENORM_DEVICE Corner slab_corner(Corner tile, int slab) const {
    const int columns = params_.is_fp32 ? Panel<float>::kColumns : Panel<Element>::kColumns;
    return {tile.row, tile.column + slab * columns};
  }

  // A stage at a time, so that the first is on its way out while the next is added.
  template <class Stored>
  FREENORM_DEVICE void apply_as(Accumulator<kTile.columns>& tile) const {
    constexpr int kSlabGroups = Panel<Stored>::kGroups;
    constexpr int kStageGroups = Slabs<Stored>::kPerStage * kSlabGroups;
#pragma unroll
    for (int first = 0; first < tile.kGroups; first += kStageGroups) {
      std::byte* panels = ring_.take() + warp_ * kPanelBytes;
      const auto for_each_strip_in_stage = [&](auto function) {
        for_each_strip(tile, [&](Strip& strip, int group) {
          if (first <= group && group < first + kStageGroups) {
            function(Panel<Stored>(panels + (group - first) / kSlabGroups * kSlabBytes), strip,
                     group % kSlabGroups);
          }
        });
      };
      if (params_.adds_residual) {
        for_each_strip_in_stage([](auto panel, Strip& strip, int at) { panel.add_to(strip, at); });
      }
      if (params_.stores_sum) {
        for_each_strip_in_stage([](auto panel, Strip& strip, int at) { panel.write(strip, at); });
      }
      hand_to_copy_engine();  // To store the sum, or else to refill the stage.
      if (params_.stores_sum) {
        in_one_lane([&] { storage_.sum_written[ring_.latest()].arrive(); });
      } else {
        ring_.release(ring_.latest());
      }
    }
  }

  const ResidualStreamParams& params_;
  Storage& storage_;
  StageRing& ring_;
  int warp_;
  std::uint32_t sum_parities_ = 0;  // One bit for each stage.
};

}  // namespace freenorm::detail
