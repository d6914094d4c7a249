// The backward kernel's producer warpgroup. One warp claims work tiles and loads their queries, one
// loads their keys, and two (the adders) add the gradient of n to its sums in global memory.
#pragma once

#include <climits>
#include <cuda/atomic>

#include "attention/kv_block.cuh"
#include "attention/long_keys/backward_storage.cuh"
#include "attention/masks/lane_mask.cuh"
#include "hopper/elect.cuh"

namespace freenorm::detail {

// Fixes the order of the additions to grad_n: at every tile of queries, a split waits for the same
// split of the work tile before its own. That one was claimed earlier, so it cannot be waiting for
// an SM.
class Progress {
 public:
  static constexpr int kDone = INT_MAX;

  FREENORM_DEVICE Progress(const LongKeysGradients& grads, int slot, int warpgroup)
      : q_tiles_done_(grads.progress == nullptr
                          ? nullptr
                          : grads.progress + std::int64_t{slot} * kLongWarpGroups + warpgroup) {}

  [[nodiscard]] FREENORM_DEVICE bool is_kept() const { return q_tiles_done_ != nullptr; }

  // A whole warp calls `follow` or `report`.
  FREENORM_DEVICE void follow(int splits, int number) const {
    const GlobalCounter earlier(q_tiles_done_[-splits * kLongWarpGroups]);
    spin_until("the previous work tile's sums", [&] {
      return __all_sync(kWholeWarp, earlier.load(cuda::memory_order_acquire) > number);
    });
    cuda::ptx::fence_proxy_async();
  }

  FREENORM_DEVICE void report(int q_tiles) const {
    if (is_kept()) {
      elect_one([&] { GlobalCounter(*q_tiles_done_).store(q_tiles, cuda::memory_order_release); });
    }
  }

 private:
  using GlobalCounter = cuda::atomic_ref<int, cuda::thread_scope_device>;

  int* q_tiles_done_;  // Every tile of queries with a lower number than this is done.
};

// Each public member is the whole task of one warp.
template <int kSize, bool kSoftmax>
class LongBackwardProducer {
 public:
  FREENORM_DEVICE LongBackwardProducer(const LongKeysParams& params, const LongKeysGradients& grads,
                                       BackwardBuffers<kSize>& buffers)
      : params_(params), grads_(grads), buffers_(buffers) {}

  // Claims work tiles and loads their queries. It claims only a few tiles of queries ahead, so work
  // tiles start roughly in the order of their slots.
  FREENORM_DEVICE void load_tiles() {
    std::uint32_t posted = 0;
    for_each_claimed_slot(
        params_, blockIdx.x,
        [&](int slot, const WorkTileInfo& info, int split) FREENORM_INLINE_LAMBDA {
          if (info.is_valid()) {
            const BackwardWorkTile work_tile = work_tile_at(info, slot, split);
            buffers_.work_tiles.post(posted++, work_tile);
            work_tile.for_each_q_tile(
                params_, [&](const QueryTileRef& q_tile) { load_q_tile(work_tile, q_tile); });
          } else {
            // The slot is empty, but if the offsets decrease, a work tile might wait for it.
            for (int warpgroup = 0; warpgroup < kLongWarpGroups; ++warpgroup) {
              Progress(grads_, slot, warpgroup).report(Progress::kDone);
            }
          }
        });
    buffers_.work_tiles.post(posted, {});
  }

  FREENORM_DEVICE void load_keys() {
    buffers_.work_tiles.for_each([&](const BackwardWorkTile& work_tile) {
      if (work_tile.places == 0) {
        return;
      }
      elect_one([&] {
        for_each_key_box<kSize, Major::K>(work_tile.coord(), [&](HeadCoord coord, int) {
          tma_prefetch_head(params_.k, coord);
          tma_prefetch_head(params_.v, coord);
        });
      });
      buffers_.kv_pipeline.produce(
          count_++, 2 * HeadShape<kSize>::kKvBlockBytes, [&](Barrier& full) {
            load_kv_block<kSize, Major::K>(params_.k, work_tile.coord(), buffers_.k, full);
            load_kv_block<kSize, Major::K>(params_.v, work_tile.coord(), buffers_.v, full);
          });
    });
  }

  FREENORM_DEVICE void add_sums(int warpgroup) {
    buffers_.work_tiles.for_each([&](const BackwardWorkTile& work_tile) {
      const Progress progress(grads_, work_tile.slot, warpgroup);
      const bool follows = progress.is_kept() && work_tile.rank > 0;
      // A report also speaks for the earlier work tiles. Under a window, none of them starts before
      // this one, or has a tile that this one's followers share and this one lacks. A boolean mask
      // promises neither, so each report then comes after a wait.
      const bool has_holes = params_.mask.by_key.exists();
      if (!has_holes && work_tile.places > 0) {
        progress.report(work_tile.number_of(work_tile.first_place));
      }
      work_tile.for_each_q_tile(params_, [&](const QueryTileRef& q_tile) {
        if (!grads_.needs_grad_n || !GradientBoxes<kSize>::has_one(warpgroup, q_tile)) {
          return;
        }
        if (follows) {
          progress.follow(params_.splits.count(), q_tile.number);
        }
        add_box_of(warpgroup, work_tile.queries, q_tile);
        if (progress.is_kept()) {
          tma_store_wait_written();
          progress.report(q_tile.number + 1);
        }
      });
      if (has_holes && follows) {
        progress.follow(params_.splits.count(), Progress::kDone - 1);
      }
      progress.report(Progress::kDone);
    });
  }

 private:
  // Work tiles go from a sequence's first keys to its last, and all start at its last queries, so
  // they find those in L2. With a fixed order of additions, each would then wait for all before it.
  // A deterministic call therefore reverses both directions, so that under a causal mask a work
  // tile starts behind the one that it follows.
  [[nodiscard]] FREENORM_DEVICE BackwardWorkTile work_tile_at(const WorkTileInfo& info, int slot,
                                                              int split) const {
    const bool reverses = grads_.progress != nullptr;
    const int kv_block = reverses ? info.rank : info.span.work_tiles() - 1 - info.rank;
    const Span queries = Span::of(params_.queries, info.sequence);
    const Range keys = info.span.positions(kv_block);
    const auto& side = params_.mask.by_key;
    const Range tiles = params_.window.transposed()
                            .tiles_seen(keys, queries.length, kTileRows)
                            .within(params_.splits.token_share(split).share_of(
                                {0, ceil_div(queries.length, kTileRows)}));
    const Range places =
        as_uniform_struct(side.places(side.list_of(info.sequence, keys.begin), tiles));
    const int group = params_.q_heads_per_kv_head;
    return {.queries = queries,
            .keys = info.span,
            .head = info.head,
            .position = first_position(kv_block, kKvBlockKeys),
            .first_place = reverses ? places.end - 1 : places.begin,
            .places = places.size(),
            .step = reverses ? -1 : 1,
            .slot = slot,
            .rank = info.rank,
            .split = split,
            .q_heads = params_.splits.head_share(split).share_of(
                {info.head * group, (info.head + 1) * group})};
  }

  static FREENORM_DEVICE HeadCoord sums_at(const Span& queries, const QueryTileRef& q_tile,
                                           int column) {
    return {0, q_tile.head, kSpareRows + queries.token + queries.length + q_tile.position, column};
  }

  FREENORM_DEVICE void load_q_tile(const BackwardWorkTile& work_tile, const QueryTileRef& q_tile) {
    const Span& queries = work_tile.queries;
    const HeadCoord coord{queries.entry, q_tile.head, queries.length + q_tile.position, 0};
    const std::uint32_t stage = buffers_.tile_pipeline.stage_of(count_);
    prefetch_bits(params_.mask.by_key, q_tile.bit_set);
    if constexpr (kSoftmax) {
      fill(buffers_.terms[stage], q_tile.head * params_.tokens + queries.token, coord.row);
    }
    buffers_.tile_pipeline.produce(count_++, sizeof buffers_.tiles[stage], [&](Barrier& full) {
      buffers_.q_tiles[stage] = q_tile;
      load_tile<kSize>(params_.q, coord, buffers_.tiles[stage].n, full);
      load_tile<kSize>(grads_.grad_z, coord, buffers_.tiles[stage].grad_z, full);
      if (grads_.needs_grad_n && work_tile.rank == 0) {
        // Prefetches the sums, since adding to a line in DRAM holds up the adder.
#pragma unroll
        for (int column = 0; column < kSize; column += kSumColumns) {
          tma_prefetch_interleaved(grads_.grad_n, sums_at(queries, q_tile, column));
        }
      }
    });
  }

  // Loads softmax's terms for a tile. A row before the sequence gets probs of zero.
  FREENORM_DEVICE void fill(TileTerms& terms, int first_term, int first_row) const {
    constexpr int kLaneRows = kTileRows / kWarpSize;
    float lse[kLaneRows];
    float dots[kLaneRows];
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      const int row = first_row + i * kWarpSize + lane_index();
      lse[i] = row >= 0 ? grads_.lse[first_term + row] : INFINITY;
      dots[i] = row >= 0 && grads_.dots != nullptr ? grads_.dots[first_term + row] : 0;
    }
    buffers_.tile_pipeline.producer_acquire(count_);
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      terms.lse.set(i * kWarpSize + lane_index(), -lse[i]);
      terms.scaled_dots.set(i * kWarpSize + lane_index(), -dots[i] * params_.scale);
    }
    __syncwarp();
  }

  FREENORM_DEVICE void add_box_of(int warpgroup, const Span& queries, const QueryTileRef& q_tile) {
    const int column = GradientBoxes<kSize>::of(warpgroup) * kBoxColumns;
    buffers_.sum_pipelines[warpgroup].consumer_wait(count_);
    issue_tma_stores([&] {
#pragma unroll
      for (int box = 0; box < kSumBoxes; ++box) {
        tma_reduce_add(grads_.grad_n, sums_at(queries, q_tile, column + box * kSumColumns),
                       buffers_.grad_n[warpgroup][box]);
      }
    });
    tma_store_wait();
    buffers_.sum_pipelines[warpgroup].consumer_release(count_++);
  }

  const LongKeysParams& params_;
  const LongKeysGradients& grads_;
  BackwardBuffers<kSize>& buffers_;
  std::uint32_t count_ = 0;  // The count in the one pipeline that this warp serves.
};

}  // namespace freenorm::detail
