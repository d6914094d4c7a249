// What the GEMM asks of a fusion.
//
// An epilogue is arithmetic on a warp's rows. A schedule decides which rows those are, and what the
// tensor cores do meanwhile: see gemm/schedules.
#pragma once

#include <concepts>

#include "gemm/loader.cuh"
#include "hopper/wgmma.cuh"

namespace freenorm::detail {

// A consumer warp's 16 rows of a finished tile.
struct WarpRows {
  TileCoord coord;  // Where they lie in the linear's output.
  int linear;
  // Whether the warp's previous rows, and its next, lie in other columns or, under ping-pong,
  // in another tile.
  bool begins_columns;
  bool ends_columns;
};

template <class Fusion, TileShape kTile>
concept GemmEpilogue = requires(Fusion fusion, TilePlace place, WarpRows rows, int index,
                                Accumulator<kTile.columns>& product, const std::byte* x,
                                void (&multiply)(BackToBack), void (&advance_mainloop)(int)) {
  typename Fusion::Params;
  typename Fusion::Storage;  // Its part of shared memory.

  // It promises one output and a wave as wide as that output, which saves registers.
  { Fusion::kNeedsWholeRows } -> std::same_as<const bool&>;
  // The linears, each with its own x, follow each other along K.
  { Fusion::kSumsLinears } -> std::same_as<const bool&>;
  // It allows GemmParams::pairs_linears.
  { Fusion::kMayPairLinears } -> std::same_as<const bool&>;

  // Consumers: initialize barriers, before the cluster first syncs.
  fusion.prepare();
  // Consumers: make the first use of global memory, before the second sync. That sync spans the
  // CTA, and its peers if they exchange through global memory.
  fusion.start();

  // Producer: fill stages of the epilogue's own, which follow each tile's operands through the
  // pipeline. Only the interleaved schedule allows them.
  fusion.load(place);
  { fusion.shares_pipeline() } -> std::same_as<bool>;

  // Helper warp: called once for each tile, with its number of K-blocks.
  fusion.help(place, index);
  { fusion.needs_helper() } -> std::same_as<bool>;

  // Consumers: learn of the warpgroup's next tile, which may not exist, before its first K-block.
  // The CTA's first tile may go unannounced.
  fusion.expect(place);
  // Consumers: see the warpgroup's boxes of x in each K-block. That must
  // start their multiplication: see wgmma_async.
  fusion.observe(x, index, multiply);
  // Consumers: called after a tile's last K-block, while that is being multiplied.
  fusion.conclude();

  // Consumers: move finished rows out of the accumulator. The tensor cores may be waiting for this,
  // so it does little else.
  fusion.hold(product, rows);
  // Consumers: finish and store the held rows, in epilogue steps. On the interleaved schedule,
  // this calls advance_mainloop(epilogue_step) before each, and Params::epilogue_steps counts them.
  fusion.store_held(advance_mainloop);
};

// An epilogue derives from this privately, and names the members that it takes in a `using`. A
// misspelt member of its own then breaks the contract, and cannot leave a default in its place.
struct EpilogueDefaults {
  static constexpr bool kNeedsWholeRows = false;
  static constexpr bool kSumsLinears = false;
  static constexpr bool kMayPairLinears = false;

  FREENORM_DEVICE void start() const {}

  FREENORM_DEVICE void load(TilePlace) const {}
  [[nodiscard]] FREENORM_DEVICE bool shares_pipeline() const { return false; }

  FREENORM_DEVICE void help(TilePlace, int /*k_blocks*/) const {}
  [[nodiscard]] FREENORM_DEVICE bool needs_helper() const { return false; }

  FREENORM_DEVICE void expect(TilePlace) const {}

  template <class Multiply>
  FREENORM_DEVICE void observe(const std::byte*, int, Multiply multiply) const {
    multiply(BackToBack{});
  }

  FREENORM_DEVICE void conclude() const {}
};

}  // namespace freenorm::detail
