// Stores one warp's rows of the output a panel at a time, with an optional addend.
#pragma once

#include "hopper/panel.cuh"
#include "hopper/tma.cuh"

namespace freenorm::detail {

template <int kWarps>
struct OutputStorage {
  std::byte panels[kWarps][kPanelBytes];  // Must lie at a multiple of kSwizzleBytes.
  // The warp's elected lane arrives and the copy engine counts bytes; the warp waits. Guards
  // reading an addend from its panel.
  Barrier addend_landed[kWarps];
};

template <class Element>
class OutputWriter {
 public:
  template <int kWarps>
  FREENORM_DEVICE OutputWriter(OutputStorage<kWarps>& storage, int warp)
      : panel_(storage.panels[warp % kWarps]),
        addend_landed_(storage.addend_landed[warp % kWarps]) {}

  FREENORM_DEVICE void prepare() const {
    in_one_lane([&] { addend_landed_.init(1); });
  }

  // Stores one panel, which `fill(panel)` writes.
  template <class Fill>
  FREENORM_DEVICE void store_panel(const CUtensorMap& output, Corner corner, Fill fill) const {
    wait_for_stores();
    fill(Panel<Element>(panel_));
    hand_to_copy_engine();
    issue_stores([&] { store_box(output, corner, panel_); });
  }

  // Stores one panel, made of `strip_at(first_group)` for each of its strips.
  template <class StripAt>
  FREENORM_DEVICE void store(const CUtensorMap& output, Corner corner, StripAt strip_at) const {
    store_panel(output, corner, [&](Panel<Element> panel) {
#pragma unroll
      for (int group = 0; group < panel.kGroups; group += Strip::kGroups) {
        panel.write(strip_at(group), group);
      }
    });
  }

  // The same, plus that panel of `addend`, rounded once.
  template <class StripAt>
  FREENORM_DEVICE void store_sum(const CUtensorMap& output, Corner corner, StripAt strip_at,
                                 const CUtensorMap& addend) {
    wait_for_stores();
    in_one_lane([&] {
      addend_landed_.arrive_and_expect_tx(kPanelBytes);
      load_box(addend, corner, panel_, addend_landed_);
    });
    wait("an addend", addend_landed_, addend_parity_);
    addend_parity_ ^= 1;
    store(output, corner, [&](int group) {
      Strip strip = strip_at(group);
      Panel<Element>(panel_).add_to(strip, group);
      return strip;
    });
  }

  // Brings a row of an addend's panels into L2, so that `store_sum` need not wait for DRAM.
  static FREENORM_DEVICE void prefetch(const CUtensorMap& addend, Corner corner, int panels) {
    in_one_lane([&] {
      for (int i = 0; i < panels; ++i) {
        prefetch_box_to_l2(addend, {corner.row, corner.column + i * Panel<Element>::kColumns});
      }
    });
  }

 private:
  std::byte* panel_;
  Barrier& addend_landed_;
  std::uint32_t addend_parity_ = 0;
};

}  // namespace freenorm::detail
