// What the GEMM asks of a fusion.
//
// An epilogue derives from EpilogueDefaults, hides the members that it needs, and adds:
//
//   Params, Storage     its parameters, and its part of shared memory
//   hold(tile, place)   consumers: each finished tile. The tensor cores wait for this, so it does
//                       little but move the tile out of the accumulator
//   store_held(pace)    consumers: the rest, in steps under the next tile's MMAs, with a call of
//                       advance_mainloop(step) before each. Params::epilogue_steps(tile) counts
//                       them
#pragma once

#include "gemm/loader.cuh"
#include "hopper/wgmma.cuh"

namespace freenorm::detail {

struct EpilogueDefaults {
  // Promises one output and a band as wide as it, which saves registers.
  static constexpr bool kNeedsWholeRows = false;
  // The linears, each with its own x, follow each other along K.
  static constexpr bool kSumsLinears = false;
  // Allows GemmParams::pairs_linears.
  static constexpr bool kMayPairLinears = false;

  // Consumers: initialize barriers, before the cluster first meets.
  FREENORM_DEVICE void prepare() const {}

  // Consumers: the first use of global memory, before the CTA meets again, or the whole grid.
  FREENORM_DEVICE void start() const {}
  [[nodiscard]] FREENORM_DEVICE bool needs_whole_grid() const { return false; }

  // Producer: fill stages of the epilogue's own, which follow each tile's through the ring.
  FREENORM_DEVICE void load(TilePlace) const {}
  [[nodiscard]] FREENORM_DEVICE bool shares_pipeline() const { return false; }

  // Helper warp: once for each tile.
  FREENORM_DEVICE void help(TilePlace, int /*k_blocks*/) const {}
  [[nodiscard]] FREENORM_DEVICE bool needs_helper() const { return false; }

  // Consumers: each box of x. Must start its multiplication; see wgmma_async.
  template <class Multiply>
  FREENORM_DEVICE void observe(const std::byte* /*x*/, int /*k_block*/, Multiply multiply) const {
    multiply(BackToBack{});
  }

  // Consumers: after a tile's last box, while it is being multiplied.
  FREENORM_DEVICE void conclude() const {}
};

}  // namespace freenorm::detail
