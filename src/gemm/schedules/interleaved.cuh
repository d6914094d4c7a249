// The interleaved schedule: all consumer warpgroups share each tile.
//
// A warpgroup holds its finished rows, starts the next tile, and runs the epilogue's steps between
// that tile's K-blocks. So an epilogue can wait for its peers while the tensor cores work.
#pragma once

#include "gemm/epilogue.cuh"
#include "gemm/mainloop.cuh"
#include "gemm/tile_scheduler.cuh"

namespace freenorm::detail {

template <TileShape kTile, class Element, class Epilogue>
class InterleavedConsumer {
 public:
  struct Storage {
    FREENORM_DEVICE void initialize() const {}
  };

  FREENORM_DEVICE InterleavedConsumer(const GemmParams& params, Storage&, Pipeline& pipeline,
                                      Epilogue& epilogue, int warp)
      : params_(params),
        epilogue_(epilogue),
        warp_(warp),
        mainloop_(params, pipeline, epilogue, warpgroup()) {}

  FREENORM_DEVICE void run(TilePipeline& tiles) {
    const WarpGroupInterleave& interleave = params_.interleave.warpgroups[warpgroup() % 2];
    std::uint32_t count = 0;  // The first tile was posted before the last sync.
    TilePlace next;
    mainloop_.begin();
#pragma unroll 1
    do {
      start_remaining_k_blocks();
      // The places are read while the MMAs run, since no register could keep them through the
      // steps.
      const TilePlace place = tiles.read(count);
      const bool knows_next = tiles.is_posted(count + 1);
      next = tiles.read(knows_next ? count + 1 : count);
      auto& products = mainloop_.finish([&] {
        if (__builtin_expect(!knows_next, 0)) {
          tiles.wait_for(count + 1);
          next = tiles.read(count + 1);
        }
        tiles.release(count++);
        epilogue_.conclude();
      });
      epilogue_.expect(next);
      epilogue_.hold(products[0], {.coord = {place.row + warp_ * kWarpRows, place.column},
                                   .linear = place.linear,
                                   .begins_columns = place.has_new_columns(),
                                   .ends_columns = next.has_new_columns()});
      if (next.exists()) {
        mainloop_.begin();
      }
      epilogue_.store_held([&](int epilogue_step) { advance_to(interleave.due(epilogue_step)); });
    } while (next.exists());
    cute::warpgroup_wait<0>();  // Nothing is in flight, but ptxas cannot see that.
  }

 private:
  // Warpgroup 0 arrives and warpgroup 1 waits. Guards no data: see kSkewKBlocks.
  static constexpr std::uint32_t kSkewBarrier = 0;

  [[nodiscard]] FREENORM_DEVICE int warpgroup() const { return warp_ / kWarpsPerGroup; }

  FREENORM_DEVICE void advance_to(int k_blocks) { mainloop_.advance_to(k_blocks); }

  FREENORM_DEVICE void start_remaining_k_blocks() {
    const bool skews = kTile.consumer_warpgroups() == 2 && params_.interleave.skews;
    if (skews && warpgroup() == 1) {
      advance_to(params_.k_blocks - kSkewKBlocks);
      cutlass::arch::NamedBarrier::sync(kTile.consumer_threads(), kSkewBarrier);
    }
    advance_to(params_.k_blocks);
    if (skews && warpgroup() == 0) {
      cutlass::arch::NamedBarrier::arrive(kTile.consumer_threads(), kSkewBarrier);
    }
  }

  const GemmParams& params_;
  Epilogue& epilogue_;
  int warp_;
  Mainloop<kTile, Element, Epilogue> mainloop_;
};

}  // namespace freenorm::detail
