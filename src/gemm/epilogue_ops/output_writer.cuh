// Stores one warp's rows of the output a panel at a time, with an optional addend.
#pragma once

#include "hopper/elect.cuh"
#include "hopper/panel.cuh"
#include "hopper/panel_loader.cuh"

namespace freenorm::detail {

template <int kWarps>
struct OutputStorage {
  std::byte panels[kWarps][kPanelBytes];  // Must lie at a multiple of kSwizzleBytes.
  Barrier addend_landed[kWarps];          // See PanelLoader.
};

// Brings a warp's rows of a tile into L2, so that loading them later need not wait for DRAM.
template <class Element>
FREENORM_DEVICE void prefetch_panels(const CUtensorMap& map, TileCoord coord, int columns) {
  elect_one([&] {
    for (int column = 0; column < columns; column += Panel<Element>::kColumns) {
      tma_prefetch(map, {coord.row, coord.column + column});
    }
  });
}

// A whole warp calls each member, and `Element` is the output's type.
class OutputWriter {
 public:
  template <int kWarps>
  FREENORM_DEVICE OutputWriter(OutputStorage<kWarps>& storage, int warp)
      : panel_(storage.panels[warp % kWarps]), addend_(storage.addend_landed[warp % kWarps]) {}

  FREENORM_DEVICE void prepare() const { addend_.prepare(); }

  // Stores one panel, which `fill(panel)` writes.
  template <class Element, class Fill>
  FREENORM_DEVICE void store_panel(const CUtensorMap& output, TileCoord coord, Fill fill) const {
    tma_store_wait();
    fill(Panel<Element>(panel_));
    tma_store_fence();
    issue_tma_stores([&] { tma_store(output, coord, panel_); });
  }

  template <class Element>
  FREENORM_DEVICE void store_packed(const CUtensorMap& output, TileCoord coord,
                                    const PackedPanel& values) const {
    store_panel<Element>(output, coord, [&](Panel<Element> panel) { panel.write_all(values); });
  }

  // Stores one panel, made of `strip_at(first_group)` for each of its strips.
  template <class Element, class StripAt>
  FREENORM_DEVICE void store(const CUtensorMap& output, TileCoord coord, StripAt strip_at) const {
    store_panel<Element>(output, coord, [&](Panel<Element> panel) {
#pragma unroll
      for (int group = 0; group < panel.kGroups; group += Strip::kGroups) {
        panel.write(strip_at(group), group);
      }
    });
  }

  // Stores one panel: the strips plus the same panel of `addend`, rounded once. Calls `meanwhile`
  // while the addend loads.
  template <class Element, class StripAt, class Meanwhile>
  FREENORM_DEVICE void store_sum(const CUtensorMap& output, TileCoord coord, StripAt strip_at,
                                 const CUtensorMap& addend, Meanwhile meanwhile) {
    tma_store_wait();
    addend_.load(addend, coord, panel_);
    meanwhile();
    addend_.wait_for_panel();
    store<Element>(output, coord, [&](int group) {
      Strip strip = strip_at(group);
      Panel<Element>(panel_).add_to(strip, group);
      return strip;
    });
  }

 private:
  std::byte* panel_;
  PanelLoader addend_;
};

}  // namespace freenorm::detail
