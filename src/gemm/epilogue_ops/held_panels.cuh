// A warp's rows of a finished tile, packed, as a queue of panels.
//
// Registers cannot be indexed, but a loop that always takes the front can stay rolled. The kernel
// then has only one copy of the loop's arithmetic, and of the mainloop between its epilogue steps.
#pragma once

#include "gemm/epilogue_ops/output_writer.cuh"

namespace freenorm::detail {

// A whole warp calls each member.
template <int kColumns>
class HeldPanels {
 public:
  static constexpr int kPanels = kColumns / kPanelColumns;

  // `coord` is where the warp's rows lie.
  FREENORM_DEVICE void hold(const PackedFragment<kColumns>& values, TileCoord coord) {
    values_ = values;
    coord_ = coord;
  }

  // Returns the front panel, or the panel that is `behind` places after it.
  [[nodiscard]] FREENORM_DEVICE PackedPanel front(int behind = 0) const {
    return values_.template part<kPanelColumns>(behind);
  }

  [[nodiscard]] FREENORM_DEVICE TileCoord coord(int behind = 0) const {
    return {coord_.row, coord_.column + behind * kPanelColumns};
  }

  FREENORM_DEVICE void pop() {
#pragma unroll
    for (int i = 1; i < kPanels; ++i) {
      values_.set_part(i - 1, front(i));
    }
    coord_ = coord(1);
  }

  // Stores the panels as they are, one in each epilogue step.
  template <class Element, class AdvanceMainloop>
  FREENORM_DEVICE void store(const OutputWriter& writer, const CUtensorMap& output,
                             AdvanceMainloop advance_mainloop) const {
#pragma unroll 1
    for (int index = 0; index < kPanels; ++index) {
      advance_mainloop(index);
      writer.store_panel<Element>(output, coord(index),
                                  [&](auto panel) { write<0, kPanels>(index, panel); });
    }
  }

 private:
  // Writes panel `index`, which it finds by a binary search from kFirst to before kEnd. Where no
  // register is needed for arithmetic, that is quicker than popping the panels.
  template <int kFirst, int kEnd, class Element>
  FREENORM_DEVICE void write(int index, Panel<Element> panel) const {
    if constexpr (constexpr int kMiddle = (kFirst + kEnd) / 2; kMiddle > kFirst) {
      index < kMiddle ? write<kFirst, kMiddle>(index, panel) : write<kMiddle, kEnd>(index, panel);
    } else {
      panel.write_all(front(kFirst));
    }
  }

  PackedFragment<kColumns> values_;
  TileCoord coord_;  // Where the front panel lies.
};

}  // namespace freenorm::detail
