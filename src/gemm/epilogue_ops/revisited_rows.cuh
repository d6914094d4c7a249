// A tile of a second input that an epilogue needs twice: when it holds its own tile, and again, a
// panel at a time, as it stores its own tile.
//
// Keeping it in shared memory would cost the pipeline a stage, and the GEMM a fifth of its speed.
// So it passes through the pipeline, and then waits in registers or, where there are too few, in
// L2.
//
// RowsInRegisters and RowsInL2 both have these members:
//
//   prepare()        Consumers: initializes the barriers.
//   load(coord)      Producer: loads the tile, after the GEMM's operands.
//   visit(use)       Consumers: calls use(strip, first_group) for each strip of the tile.
//   revisit(panel)   Consumers: after `visit`, returns each panel in turn. `panel` is a constant.
//   request(coord)   Consumers: names the warp's next panel, in this tile or the next. The warp
//                    must have called tma_store_fence since it read the previous panel.
#pragma once

#include "gemm/epilogue_ops/slabs.cuh"
#include "hopper/panel_loader.cuh"

namespace freenorm::detail {

struct RevisitedMaps {
  const CUtensorMap& slabs;
  const CUtensorMap& panels;
};

// Brings the tile's columns from kFirst on through the pipeline.
template <TileShape kTile, class Element, int kFirst>
class ThroughPipeline {
 public:
  FREENORM_DEVICE ThroughPipeline(const CUtensorMap& map, Pipeline& pipeline, int warp)
      : map_(map), pipeline_(pipeline), warp_(warp) {}

  FREENORM_DEVICE void load(TileCoord tile) const {
    constexpr SlabLayout kSlabs = SlabLayout::of<Element>(kTile, kColumns);
    kSlabs.load(pipeline_, map_, {tile.row, tile.column + kFirst});
  }

  template <class Use>
  FREENORM_DEVICE void visit(Use use) const {
    using Panels = StagePanels<kTile, Element, kColumns>;
    Panels::for_each_stage([&](int first) {
      PackedFragment<kColumns> strips;
      const auto for_each_strip_in = [&](const Panels& panels, auto function) {
#pragma unroll
        for (int group = 0; group < strips.kGroups; group += Strip::kGroups) {
          if (panels.has(group)) {
            function(group);
          }
        }
      };
      const Panels panels(pipeline_.consumer_wait(), warp_, first);
      for_each_strip_in(panels, [&](int group) {
        strips.set_strip(group, panels.panel(group).read_packed(panels.place(group)));
      });
      for_each_strip_in(
          panels, [&](int group) { use(strips.strip(group), kFirst / kGroupColumns + group); });
      tma_store_fence();  // TMA will next refill the stage.
      pipeline_.consumer_release(pipeline_.latest());
    });
  }

 private:
  static constexpr int kColumns = kTile.columns - kFirst;

  const CUtensorMap& map_;
  Pipeline& pipeline_;
  int warp_;
};

template <TileShape kTile, class Element>
class RowsInRegisters {
 public:
  struct Panels {};
  struct Barriers {};

  FREENORM_DEVICE RowsInRegisters(RevisitedMaps maps, Panels&, Barriers&, Pipeline& pipeline,
                                  int warp)
      : pipeline_(maps.slabs, pipeline, warp) {}

  FREENORM_DEVICE void prepare() const {}
  FREENORM_DEVICE void request(TileCoord) const {}
  FREENORM_DEVICE void load(TileCoord tile) const { pipeline_.load(tile); }

  template <class Use>
  FREENORM_DEVICE void visit(Use use) {
    pipeline_.visit([&](PackedStrip strip, int group) {
      values_.set_strip(group, strip);
      use(strip, group);
    });
  }

  [[nodiscard]] FREENORM_DEVICE PackedPanel revisit(int index) const {
    return values_.template part<kPanelColumns>(index);
  }

 private:
  ThroughPipeline<kTile, Element, 0> pipeline_;
  PackedFragment<kTile.columns> values_;
};

// Each warp has room for one panel. The tile's first panel goes straight there, so the other panels
// fit into one stage.
template <TileShape kTile, class Element>
class RowsInL2 {
  static constexpr int kWarps = kTile.consumer_warps();

 public:
  struct Panels {
    std::byte data[kWarps][kPanelBytes];  // Must lie at a multiple of kSwizzleBytes.
  };
  struct Barriers {
    Barrier landed[kWarps];  // See PanelLoader.
  };

  FREENORM_DEVICE RowsInL2(RevisitedMaps maps, Panels& panels, Barriers& barriers,
                           Pipeline& pipeline, int warp)
      : map_(maps.panels),
        pipeline_(maps.slabs, pipeline, warp),
        panel_(panels.data[warp % kWarps]),
        loader_(barriers.landed[warp % kWarps]) {}

  FREENORM_DEVICE void prepare() const { loader_.prepare(); }
  FREENORM_DEVICE void load(TileCoord tile) const { pipeline_.load(tile); }

  template <class Use>
  FREENORM_DEVICE void visit(Use use) {
    pipeline_.visit(use);
    loader_.wait_for_panel();
    const PackedPanel first = read();
#pragma unroll
    for (int group = 0; group < first.kGroups; group += Strip::kGroups) {
      use(first.strip(group), group);
    }
  }

  [[nodiscard]] FREENORM_DEVICE PackedPanel revisit(int index) {
    if (index > 0) {
      loader_.wait_for_panel();
    }
    return read();
  }

  FREENORM_DEVICE void request(TileCoord coord) const { loader_.load(map_, coord, panel_); }

 private:
  [[nodiscard]] FREENORM_DEVICE PackedPanel read() const {
    return Panel<Element>(panel_).read_all();
  }

  const CUtensorMap& map_;
  ThroughPipeline<kTile, Element, kPanelColumns> pipeline_;
  std::byte* panel_;
  PanelLoader loader_;
};

template <TileShape kTile, class Element>
using RevisitedRows = std::conditional_t<keeps_rows_in_registers(kTile),
                                         RowsInRegisters<kTile, Element>, RowsInL2<kTile, Element>>;

}  // namespace freenorm::detail
