// The backward kernel's last warpgroup. One warp claims jobs and loads their tiles, one loads their
// keys, and two add the gradient of n to its sums in global memory.
#pragma once

#include <climits>

#include "attention/kv_block.cuh"
#include "attention/long_keys/backward_storage.cuh"

namespace freenorm::detail {

// For a fixed order of additions: each job follows the one in the slot before its own, step by
// step. That one was claimed earlier, so it cannot be waiting for an SM.
class Progress {
 public:
  static constexpr int kDone = INT_MAX;

  FREENORM_DEVICE Progress(const LongKeysGradients& grads, int slot, int group)
      : steps_(grads.progress == nullptr
                   ? nullptr
                   : grads.progress + std::int64_t{slot} * kJobGroups + group) {}

  [[nodiscard]] FREENORM_DEVICE bool is_kept() const { return steps_ != nullptr; }

  // These two are for a whole warp.
  FREENORM_DEVICE void follow(const Step& step) const {
    const GlobalCounter earlier(steps_[-kJobGroups]);
    spin_until("the sums of the job before", [&] {
      return __all_sync(kWholeWarp, earlier.load(cuda::memory_order_acquire) > step.number);
    });
    cuda::ptx::fence_proxy_async();
  }

  FREENORM_DEVICE void report(int steps) const {
    if (is_kept()) {
      elect_one([&] { GlobalCounter(*steps_).store(steps, cuda::memory_order_release); });
    }
  }

 private:
  int* steps_;  // All that have lower numbers than this are done.
};

// Each public member takes a whole warp.
template <int kSize, bool kSoftmax>
class BackwardFeed {
 public:
  FREENORM_DEVICE BackwardFeed(const LongKeysParams& params, const LongKeysGradients& grads,
                               BackwardBuffers<kSize>& buffers)
      : params_(params), grads_(grads), buffers_(buffers) {}

  // It claims a job only a few steps ahead, so jobs start about in the order of their slots.
  FREENORM_DEVICE void load_tiles() {
    JobQueue queue(params_, {1, 0, 0});
    std::uint32_t jobs = 0;
    while (queue.claim()) {
      const Slot slot = params_.jobs.at(queue.index());
      if (slot.has_job()) {
        const BlockJob job = job_in(slot, queue.index());
        buffers_.jobs.post(jobs++, job);
        job.for_each_step(params_.shared_heads, [&](const Step& step) { load_step(job, step); });
      } else {  // With offsets that fall, a job might follow it.
        for (int group = 0; group < kJobGroups; ++group) {
          Progress(grads_, queue.index(), group).report(Progress::kDone);
        }
      }
    }
    buffers_.jobs.post(jobs, {});
  }

  FREENORM_DEVICE void load_keys() {
    buffers_.jobs.for_each([&](const BlockJob& job) {
      if (job.steps == 0) {
        return;
      }
      elect_one([&] {
        for_each_key_box<kSize, Major::K>(job.coord(), [&](HeadCoord coord, int) {
          tma_prefetch_head(params_.k, coord);
          tma_prefetch_head(params_.v, coord);
        });
      });
      buffers_.kv_pipeline.produce(count_++, 2 * HeadShape<kSize>::kBlockBytes, [&](Barrier& full) {
        load_key_block<kSize, Major::K>(params_.k, job.coord(), buffers_.k, full);
        load_key_block<kSize, Major::K>(params_.v, job.coord(), buffers_.v, full);
      });
    });
  }

  FREENORM_DEVICE void add_sums(int group) {
    buffers_.jobs.for_each([&](const BlockJob& job) {
      const Progress progress(grads_, job.slot, group);
      // No job before this one has these steps either, as none starts at an earlier tile.
      progress.report(job.first.number);
      job.for_each_step(params_.shared_heads, [&](const Step& step) {
        if (!grads_.needs_grad_n || !GradientBoxes<kSize>::has_one(group, step)) {
          return;
        }
        if (progress.is_kept() && job.rank > 0) {
          progress.follow(step);
        }
        add_box_of(group, job.queries, step);
        if (progress.is_kept()) {
          tma_store_wait_written();
          progress.report(step.number + 1);
        }
      });
      progress.report(Progress::kDone);
    });
  }

 private:
  // Jobs go from a sequence's first keys to its last, and all start at its last queries, so they
  // meet in L2. In a fixed order, each would then wait for all before it. So there both directions
  // are reversed, and under a causal mask a job starts behind the one that it follows.
  [[nodiscard]] FREENORM_DEVICE BlockJob job_in(const Slot& slot, int index) const {
    const bool reverses = grads_.progress != nullptr;
    const int block = reverses ? slot.rank : slot.span.jobs() - 1 - slot.rank;
    const Span queries = Span::of(params_.queries, slot.sequence);
    const Range tiles =
        params_.band.transposed().tiles_seen(slot.span.positions(block), queries.length, kTileRows);
    const int skipped = reverses ? ceil_div(queries.length, kTileRows) - tiles.end : tiles.begin;
    return {.queries = queries,
            .keys = slot.span,
            .head = slot.head,
            .position = first_position(block, kBlockKeys),
            .first = {skipped * params_.shared_heads, slot.head * params_.shared_heads,
                      first_position(reverses ? tiles.end - 1 : tiles.begin, kTileRows)},
            .steps = tiles.size() * params_.shared_heads,
            .stride = reverses ? kTileRows : -kTileRows,
            .slot = index,
            .rank = slot.rank};
  }

  static FREENORM_DEVICE TileCoord sums_at(const Span& queries, const Step& step, int column) {
    return {kSpareRows + queries.token + queries.length + step.position,
            step.head * kSize + column};
  }

  FREENORM_DEVICE void load_step(const BlockJob& job, const Step& step) {
    const Span& queries = job.queries;
    const HeadCoord coord{queries.entry, step.head, queries.length + step.position, 0};
    const std::uint32_t stage = buffers_.tile_pipeline.stage_of(count_);
    if constexpr (kSoftmax) {
      fill(buffers_.terms[stage], step.head * params_.tokens + queries.token, coord.row);
    }
    buffers_.tile_pipeline.produce(count_++, sizeof buffers_.tiles[stage], [&](Barrier& full) {
      load_tile<kSize>(params_.q, coord, buffers_.tiles[stage].n, full);
      load_tile<kSize>(grads_.grad_z, coord, buffers_.tiles[stage].grad_z, full);
      if (grads_.needs_grad_n && job.rank == 0) {  // Adding to a line in DRAM holds up the adder.
#pragma unroll
        for (int column = 0; column < kSize; column += kSumColumns) {
          tma_prefetch_interleaved(grads_.grad_n, sums_at(queries, step, column));
        }
      }
    });
  }

  // A row before the sequence gets weights of zero.
  FREENORM_DEVICE void fill(TileTerms& terms, int first_term, int first_row) const {
    constexpr int kLaneRows = kTileRows / kWarpSize;
    float log_sums[kLaneRows];
    float dots[kLaneRows];
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      const int row = first_row + i * kWarpSize + lane_index();
      log_sums[i] = row >= 0 ? grads_.log_sums[first_term + row] : INFINITY;
      dots[i] = row >= 0 && grads_.dots != nullptr ? grads_.dots[first_term + row] : 0;
    }
    buffers_.tile_pipeline.producer_acquire(count_);
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      terms.log_sums.set(i * kWarpSize + lane_index(), -log_sums[i]);
      terms.scaled_dots.set(i * kWarpSize + lane_index(), -dots[i] * params_.scale);
    }
    __syncwarp();
  }

  FREENORM_DEVICE void add_box_of(int group, const Span& queries, const Step& step) {
    const int column = GradientBoxes<kSize>::of(group) * kBoxEdge;
    buffers_.sum_pipelines[group].consumer_wait(count_);
    issue_tma_stores([&] {
#pragma unroll
      for (int box = 0; box < kSumBoxes; ++box) {
        tma_reduce_add(grads_.grad_n, sums_at(queries, step, column + box * kSumColumns),
                       buffers_.grad_n[group][box]);
      }
    });
    tma_store_wait();
    buffers_.sum_pipelines[group].consumer_release(count_++);
  }

  const LongKeysParams& params_;
  const LongKeysGradients& grads_;
  BackwardBuffers<kSize>& buffers_;
  std::uint32_t count_ = 0;  // At the warp's own ring.
};

}  // namespace freenorm::detail
