// A tile of a further matrix, which follows the tile's operands through the pipeline and so needs
// no shared memory of its own. It comes in slabs: one panel for each consumer warp.
#pragma once

#include "gemm/loader.cuh"
#include "hopper/panel.cuh"

namespace freenorm::detail {

// A tile's slabs take as few stages as they can, and share them evenly.
struct SlabLayout {
  int bytes;  // `bytes` and `columns` are those of one slab.
  int columns;
  int count;
  int per_stage;

  template <class Stored>
  static constexpr SlabLayout of(TileShape tile, int columns) {
    const int bytes = tile.consumer_warps() * kPanelBytes;
    const int count = columns / Panel<Stored>::kColumns;
    return {bytes, Panel<Stored>::kColumns, count,
            ceil_div(count, ceil_div(count, tile.stage_bytes() / bytes))};
  }

  // Calls `function(first_slab, slabs)` for each stage.
  template <class Function>
  FREENORM_DEVICE void for_each_stage(Function function) const {
#pragma unroll 1
    for (int first = 0; first < count; first += per_stage) {
      function(first, min(count - first, per_stage));
    }
  }

  [[nodiscard]] FREENORM_DEVICE TileCoord coord(TileCoord tile, int slab) const {
    return {tile.row, tile.column + slab * columns};
  }

  // Called by the producer. If `copies` is false, the stages only make room.
  FREENORM_DEVICE void load(Pipeline& pipeline, const CUtensorMap& map, TileCoord tile,
                            bool copies = true) const {
    for_each_stage([&](int first, int slabs) {
      const int loads = copies ? slabs : 0;
      const Stage stage = pipeline.producer_acquire(loads * bytes);
#pragma unroll 1
      for (int i = 0; i < loads; ++i) {
        tma_load(map, coord(tile, first + i), stage.data + i * bytes, *stage.full);
      }
    });
  }
};

// A consumer warp's panels in one stage, which has the tile's groups of columns from `first` on.
template <TileShape kTile, class Stored, int kColumns = kTile.columns>
class StagePanels {
 public:
  FREENORM_DEVICE StagePanels(std::byte* stage, int warp, int first)
      : panels_(stage + warp * kPanelBytes), first_(first) {}

  // Calls `function(first)` for each stage.
  template <class Function>
  static FREENORM_DEVICE void for_each_stage(Function function) {
#pragma unroll
    for (int first = 0; first < kTileGroups; first += kStageGroups) {
      function(first);
    }
  }

  [[nodiscard]] FREENORM_DEVICE bool has(int group) const {
    return first_ <= group && group < first_ + kStageGroups;
  }

  // The panel that has one of the tile's groups, and the group's place in it.
  [[nodiscard]] FREENORM_DEVICE Panel<Stored> panel(int group) const {
    return Panel<Stored>(panels_ + (group - first_) / kPanelGroups * kSlabBytes);
  }
  [[nodiscard]] static FREENORM_DEVICE int place(int group) { return group % kPanelGroups; }

 private:
  static constexpr int kTileGroups = kColumns / kGroupColumns;
  static constexpr int kPanelGroups = Panel<Stored>::kGroups;
  static constexpr int kSlabBytes = SlabLayout::of<Stored>(kTile, kColumns).bytes;
  static constexpr int kStageGroups =
      SlabLayout::of<Stored>(kTile, kColumns).per_stage * kPanelGroups;

  std::byte* panels_;
  int first_;
};

}  // namespace freenorm::detail
