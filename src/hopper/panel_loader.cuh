// Brings one warp's rows of a matrix into a panel of its own, so that it waits for no other warp.
#pragma once

#include "hopper/elect.cuh"
#include "hopper/geometry.h"
#include "hopper/tma.cuh"

namespace freenorm::detail {

// A whole warp calls each member. Loads and waits alternate.
class PanelLoader {
 public:
  // At `landed`, the warp's elected lane arrives and TMA counts bytes; the warp waits. It guards
  // reading the panel.
  FREENORM_DEVICE explicit PanelLoader(Barrier& landed) : landed_(landed) {}

  FREENORM_DEVICE void prepare() const {
    elect_one([&] { landed_.init(1); });
  }

  // Starts loading a panel. The warp must have called tma_store_fence since it last used the panel.
  // A __syncwarp is not enough: behind wgmma's reads, an ldmatrix can wait for longer than this
  // copy takes.
  FREENORM_DEVICE void load(const CUtensorMap& map, TileCoord coord, std::byte* panel) const {
    elect_one([&] {
      landed_.arrive_and_expect_tx(kPanelBytes);
      tma_load(map, coord, panel, landed_);
    });
  }

  // Starts loading a panel from each of two matrices, into adjacent panels. The rule for `load`
  // applies.
  FREENORM_DEVICE void load_two(const CUtensorMap& first, const CUtensorMap& second,
                                TileCoord coord, std::byte* panels) const {
    elect_one([&] {
      landed_.arrive_and_expect_tx(2 * kPanelBytes);
      tma_load(first, coord, panels, landed_);
      tma_load(second, coord, panels + kPanelBytes, landed_);
    });
  }

  FREENORM_DEVICE void wait_for_panel() {
    wait("a panel", landed_, phase_);
    phase_ ^= 1;
  }

 private:
  Barrier& landed_;
  std::uint32_t phase_ = 0;
};

}  // namespace freenorm::detail
