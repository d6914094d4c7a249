// What the GEMM asks of a fusion.
//
// An epilogue derives from EpilogueDefaults, hides the members that it needs, and adds:
//
//   Params, Storage     Its parameters, and its part of shared memory.
//   hold(tile, place, next)
//                       Consumers: called with each finished tile, and the place of the next, which
//                       may not exist. The tensor cores wait for it, so it does little but move the
//                       tile out of the accumulator.
//   store_held(advance_mainloop)
//                       Consumers: finishes and stores the held tile, in epilogue steps that run
//                       under the next tile's MMAs. It calls advance_mainloop(epilogue_step) before
//                       each, and Params::epilogue_steps(tile) counts them.
#pragma once

#include "gemm/loader.cuh"
#include "hopper/wgmma.cuh"

namespace freenorm::detail {

struct EpilogueDefaults {
  // The epilogue promises one output and a wave as wide as that output, which saves registers.
  static constexpr bool kNeedsWholeRows = false;
  // The linears, each with its own x, follow each other along K.
  static constexpr bool kSumsLinears = false;
  // Allows GemmParams::pairs_linears.
  static constexpr bool kMayPairLinears = false;

  // Consumers: initialize barriers, before the cluster first syncs.
  FREENORM_DEVICE void prepare() const {}

  // Consumers: make the first use of global memory, before the second sync. That sync spans the
  // CTA, and its peers if they exchange through global memory.
  FREENORM_DEVICE void start() const {}

  // Producer: fill stages of the epilogue's own, which follow each tile's operands through the
  // pipeline.
  FREENORM_DEVICE void load(TilePlace) const {}
  [[nodiscard]] FREENORM_DEVICE bool shares_pipeline() const { return false; }

  // Helper warp: called once for each tile.
  FREENORM_DEVICE void help(TilePlace, int /*k_blocks*/) const {}
  [[nodiscard]] FREENORM_DEVICE bool needs_helper() const { return false; }

  // Consumers: called with each box of x. It must start that box's multiplication; see wgmma_async.
  template <class Multiply>
  FREENORM_DEVICE void observe(const std::byte* /*x*/, int /*k_block*/, Multiply multiply) const {
    multiply(BackToBack{});
  }

  // Consumers: called after a tile's last box, while that box is being multiplied.
  FREENORM_DEVICE void conclude() const {}
};

}  // namespace freenorm::detail
