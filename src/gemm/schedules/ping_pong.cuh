// The ping-pong schedule: two consumer warpgroups take turns at the tensor cores.
//
// Each has every other tile to itself, and runs the whole epilogue while the other multiplies. So
// the tensor cores never wait for arithmetic that takes less time than a tile's MMAs.
#pragma once

#include "gemm/epilogue.cuh"
#include "gemm/mainloop.cuh"
#include "gemm/tile_scheduler.cuh"
#include "hopper/elect.cuh"

namespace freenorm::detail {

template <TileShape kTile, class Element, class Epilogue>
class PingPongConsumer {
  static constexpr int kWarpGroups = kTile.consumer_warpgroups();
  static constexpr int kRowBlocks = kTile.own_row_blocks();
  static_assert(kRowBlocks == 3);

 public:
  struct Storage {
    // Each warp of the other warpgroup arrives, once it has started a tile's last K-block; this
    // one's warps wait. Guards waiting for a stage: any sooner, the stage's barrier could be a
    // whole phase behind.
    Barrier turn[kWarpGroups];

    FREENORM_DEVICE void initialize() const {
      for (const Barrier& barrier : turn) {
        barrier.init(kWarpsPerGroup);
      }
    }
  };

  FREENORM_DEVICE PingPongConsumer(const GemmParams& params, Storage& storage, Pipeline& pipeline,
                                   Epilogue& epilogue, int warp)
      : params_(params),
        storage_(storage),
        pipeline_(pipeline),
        epilogue_(epilogue),
        warpgroup_(warp / kWarpsPerGroup),
        first_row_(warp % kWarpsPerGroup * kWarpRows) {}

  FREENORM_DEVICE void run(TilePipeline& tiles) {
    Mainloop<kTile, Element, Epilogue> mainloop(params_, pipeline_, epilogue_, 0);
#pragma unroll 1
    for (std::uint32_t count = warpgroup_;; count += kWarpGroups) {
      tiles.wait_for(count);
      const TilePlace place = as_uniform_struct(tiles.read(count));
      if (!place.exists()) {
        return;
      }
      epilogue_.expect(place);
      if (count > 0) {
        const std::uint32_t earlier_waits = (count - 1) / kWarpGroups;
        wait("a turn", storage_.turn[warpgroup_], earlier_waits % 2);
        pipeline_.skip(params_.k_blocks);  // Those were the other warpgroup's.
      }
      mainloop.begin();
      mainloop.advance_to(params_.k_blocks);
      __syncwarp();  // One lane arrives for all.
      elect_one([&] { storage_.turn[1 - warpgroup_].arrive(); });
      auto& products = mainloop.finish([&] {
        tiles.release(count);
        epilogue_.conclude();
      });
      store(products, place);
    }
  }

 private:
  // The row blocks share one copy of store_held, as three would not fit in the instruction cache.
  // The first is held before the loop, so that ptxas can reuse its registers for the others.
  FREENORM_DEVICE void store(Accumulator<kTile.columns> (&products)[kRowBlocks], TilePlace place) {
    const auto hold = [&](int block) FREENORM_INLINE_LAMBDA {
      epilogue_.hold(products[block],
                     {.coord = {place.row + block * kWarpGroupRows + first_row_, place.column},
                      .linear = place.linear,
                      .begins_columns = block == 0,
                      .ends_columns = block == kRowBlocks - 1});
    };
    hold(0);
#pragma unroll 1
    for (int next = 1;; ++next) {
      epilogue_.store_held([](int) {});
      if (next == kRowBlocks) {
        return;
      }
      next == 1 ? hold(1) : hold(2);
    }
  }

  const GemmParams& params_;
  Storage& storage_;
  Pipeline& pipeline_;
  Epilogue& epilogue_;
  int warpgroup_;
  int first_row_;  // The warp's first row within a row block.
};

}  // namespace freenorm::detail
