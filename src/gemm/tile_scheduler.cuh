// The GEMM's scheduler warp: claims units of work, and tells the CTA's other warps each tile.
#pragma once

#include "gemm/loader.cuh"
#include "hopper/work_pipeline.cuh"
#include "scheduler/scheduler.cuh"

namespace freenorm::detail {

// Under ping-pong, a warpgroup reads every other tile. With an even number of stages it keeps to
// the same ones, and so still sees each phase of their barriers.
static_assert(kMostUnitTiles % 2 == 0);
using TilePipeline = WorkPipeline<TilePlace, kMostUnitTiles>;

template <TileShape kTile, class Epilogue>
class TileScheduler {
 public:
  FREENORM_DEVICE TileScheduler(const GemmParams& params, TilePipeline& tiles, int seat)
      : params_(params), tiles_(tiles), seat_(seat) {}

  // Where a tile lies. The result has no history: see post_tile.
  static FREENORM_DEVICE TilePlace place(const GemmParams& params, TileIndex tile) {
    if constexpr (Epilogue::kNeedsWholeRows) {
      return {tile.row * kTile.rows, 0, tile.column * kTile.columns};
    } else {
      const auto [linear, column_tile] = params.linears.locate(tile.column);
      const int columns =
          Loader<kTile, Epilogue>::pairs_linears(params) ? kTile.columns / 2 : kTile.columns;
      return {tile.row * kTile.rows, linear, column_tile * columns};
    }
  }

  // Posts the CTA's own first unit. That neither waits nor uses global memory.
  FREENORM_DEVICE void start() { post({seat_ / params_.queues.group_size, 0, 0}); }

  // Posts all the other units.
  FREENORM_DEVICE void run() {
    const WorkQueues& queues = params_.queues;
    const auto length = [&](int queue) { return params_.schedule.units(queue); };
    if (queues.has_claims) {
      Scheduler scheduler(queues, seat_);
      scheduler.take_own_unit(ceil_div(share_.tiles, params_.schedule.unit_tiles));
#pragma unroll 1
      for (;;) {
        // A unit lasts long enough to hide a claim.
        const int tiles_ahead = (scheduler.helps_next() ? 1 : 2) * params_.schedule.unit_tiles;
        if (tiles_ahead < kMostUnitTiles) {
          tiles_.wait_for_backlog(count_, tiles_ahead);
        }
        const WorkUnit unit = scheduler.next(queues, length);
        if (!unit.exists()) {
          break;
        }
        post(unit);
      }
    }
    tiles_.post(count_, {.row = -1});
    if constexpr (kTile.is_ping_pong) {
      tiles_.post(count_ + 1, {.row = -1});  // Each warpgroup reads only every other tile.
    }
    Scheduler::leave(queues);
  }

 private:
  FREENORM_DEVICE void post(WorkUnit unit) {
    const TileSchedule& schedule = params_.schedule;
    if (std::exchange(queue_, unit.queue) != unit.queue) {
      share_ = schedule.share_of(queue_, seat_);
    }
    if constexpr (Epilogue::kNeedsWholeRows) {
      share_.across = 1;  // As a constant, it spares a division.
    }
    const int first = unit.position * schedule.unit_tiles;
    const int end = min(first + schedule.unit_tiles, share_.tiles);
#pragma unroll 1
    for (int index = first; index < end; ++index) {
      post_tile(share_.at(index));
    }
  }

  FREENORM_DEVICE void post_tile(TileIndex tile) {
    repeats_ = tile.column == previous_.column ? min(repeats_ + 1, kTile.stages()) : 0;
    TilePlace work = place(params_, tile);
    work.history =
        (tile.row != previous_.row ? TilePlace::kHasNewRows : 0) | repeats_ * TilePlace::kRepeat;
    tiles_.post(count_++, work);
    previous_ = tile;
  }

  const GemmParams& params_;
  TilePipeline& tiles_;
  int seat_;
  int queue_ = -1;
  Assignment share_ = {};  // Of queue_.
  std::uint32_t count_ = 0;
  TileIndex previous_{-1, -1};
  int repeats_ = 0;
};

}  // namespace freenorm::detail
