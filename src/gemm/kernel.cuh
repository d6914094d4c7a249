// The persistent, warp-specialised GEMM that every fusion runs on.
//
// The consumer warpgroups multiply, on one of the schedules in gemm/schedules. The last warpgroup
// has the producer thread, a helper warp and the scheduler warp. A fusion is an epilogue class: see
// epilogue.cuh.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "gemm/epilogue.cuh"
#include "gemm/schedules/interleaved.cuh"
#include "gemm/schedules/ping_pong.cuh"
#include "gemm/tile_scheduler.cuh"
#include "hopper/elect.cuh"
#include "scheduler/peer_group.cuh"

namespace freenorm::detail {

template <TileShape kTile, class Element, class Epilogue>
using Consumer = std::conditional_t<kTile.is_ping_pong, PingPongConsumer<kTile, Element, Epilogue>,
                                    InterleavedConsumer<kTile, Element, Epilogue>>;

template <TileShape kTile, class Element, class Epilogue>
struct GemmStorage {
  alignas(kSwizzleBytes) std::byte stages[kTile.stages()][kTile.stage_bytes()];
  typename Epilogue::Storage epilogue;
  PipelineBarriers<kTile.stages()> barriers;
  TilePipeline tiles;
  int ticket;
  typename Consumer<kTile, Element, Epilogue>::Storage consumer;
};

// The producer's warpgroup keeps this many registers, the fewest with which it does not spill, and
// passes the rest to the consumers. A lone consumer warpgroup has enough without them.
inline constexpr int kProducerRegisters = 40;

constexpr int consumer_registers(TileShape tile) {
  const int at_launch = registers_at_launch(tile.threads());
  const int passed_on = (at_launch - kProducerRegisters) / tile.consumer_warpgroups();
  return at_launch + passed_on / kRegisterGranule * kRegisterGranule;
}

// One CTA's work, by role.
template <TileShape kTile, class Element, GemmEpilogue<kTile> Epilogue>
class GemmCta {
  using Storage = GemmStorage<kTile, Element, Epilogue>;

 public:
  FREENORM_DEVICE GemmCta(const GemmParams& params,
                          const typename Epilogue::Params& epilogue_params, Storage& storage,
                          Pipeline& pipeline, int seat)
      : params_(params),
        storage_(storage),
        warp_(uniform_warp_index()),
        seat_(seat),
        first_(as_uniform_struct(params.schedule.assignment(seat).first)),
        pipeline_(pipeline),
        scheduler_(params, storage.tiles, seat),
        epilogue_(epilogue_params, storage.epilogue, pipeline, params.schedule, first_, warp_) {}

  FREENORM_DEVICE void run() {
    set_up();
    if (is_consumer()) {
      if constexpr (kTile.consumer_warpgroups() > 1) {
        cutlass::arch::warpgroup_reg_alloc<consumer_registers(kTile)>();
      }
      Consumer<kTile, Element, Epilogue>(params_, storage_.consumer, pipeline_, epilogue_, warp_)
          .run(storage_.tiles);
      tma_store_wait();
    } else {
      if constexpr (kTile.consumer_warpgroups() > 1) {
        cutlass::arch::warpgroup_reg_dealloc<kProducerRegisters>();
      }
      if (warp_ == kProducerWarp) {
        elect_one([&] { produce(); });
      } else if (warp_ == kHelperWarp && epilogue_.needs_helper()) {
        storage_.tiles.for_each([&](TilePlace tile) { epilogue_.help(tile, params_.k_blocks); });
      } else if (warp_ == kSchedulerWarp) {
        scheduler_.run();
      }
    }
    // No CTA may exit while another can still reach into its shared memory.
    if (in_cluster()) {
      cute::cluster_sync();
    }
  }

 private:
  using Tiles = TileScheduler<kTile, Epilogue>;

  static constexpr int kProducerWarp = kTile.consumer_warps();
  static constexpr int kHelperWarp = kProducerWarp + 1;
  static constexpr int kSchedulerWarp = kProducerWarp + 2;

  [[nodiscard]] FREENORM_DEVICE bool is_consumer() const { return warp_ < kProducerWarp; }
  [[nodiscard]] FREENORM_DEVICE bool in_cluster() const {
    return params_.schedule.cluster_size > 1;
  }
  [[nodiscard]] FREENORM_DEVICE int early_k_blocks() const {
    return min(params_.k_blocks, kTile.stages());
  }

  [[nodiscard]] FREENORM_DEVICE Loader<kTile, Epilogue> loader(Pipeline& pipeline) const {
    return {params_, pipeline, !epilogue_.shares_pipeline()};
  }

  FREENORM_DEVICE void set_up() {
    if (is_consumer()) {
      epilogue_.prepare();
    } else if (warp_ == kProducerWarp) {
      elect_one([&] {
        cute::prefetch_tma_descriptor(&params_.weights[Tiles::place(params_, first_).linear]);
        storage_.barriers.initialize(kTile.sharing_warps(), params_.schedule.cluster_size);
        storage_.consumer.initialize();
      });
    } else if (warp_ == kSchedulerWarp) {
      const int readers = kTile.sharing_warps() + 1 + (epilogue_.needs_helper() ? 1 : 0);
      elect_one([&] { storage_.tiles.initialize(readers); });
    }
    // All threads sync. Guards the use of any barrier in the cluster.
    cutlass::arch::fence_barrier_init();
    in_cluster() ? cute::cluster_sync() : __syncthreads();

    if (warp_ == kHelperWarp) {
      elect_one([&] { warm_x(); });
    } else if (warp_ == kSchedulerWarp) {
      scheduler_.start();
    }
    // With PDL, everything up to here may overlap the previous kernel in the stream.
    cudaGridDependencySynchronize();
    cudaTriggerProgrammaticLaunchCompletion();

    if (is_consumer()) {
      epilogue_.start();
    } else if (warp_ == kProducerWarp) {
      elect_one([&] {
        // This works on a copy, so that the compiler knows pipeline_ to be uniform.
        Pipeline pipeline = pipeline_;
        loader(pipeline).load(Tiles::place(params_, first_), 0, early_k_blocks());
      });
    }
    // All threads sync, while those loads are in flight. Guards reading what the epilogue set up.
    sync_seated_peers(params_.queues, seat_, warp_);
  }

  // Prefetches the first K-blocks of x into L2. That is safe whatever the previous kernel writes,
  // since L2 is coherent.
  FREENORM_DEVICE void warm_x() const {
#pragma unroll 1
    for (int k_block = 0; k_block < params_.warm_k_blocks; ++k_block) {
      const int row_tile = first_.row + k_block / params_.k_blocks * params_.schedule.wave_height;
      if (row_tile < params_.schedule.row_tiles) {
        tma_prefetch(params_.x[0], {row_tile * kTile.rows, k_block % params_.k_blocks * kBlockK});
      }
    }
  }

  FREENORM_DEVICE void produce() {
    const Loader<kTile, Epilogue> operands = loader(pipeline_);
    pipeline_.skip(early_k_blocks());
#pragma unroll 1
    for (std::uint32_t count = 0;; ++count) {
      const TilePlace tile = storage_.tiles.take_alone(count);
      if (!tile.exists()) {
        return;
      }
      operands.load(tile, count == 0 ? early_k_blocks() : 0, params_.k_blocks);
      epilogue_.load(tile);
    }
  }

  const GemmParams& params_;
  Storage& storage_;
  int warp_;
  int seat_;
  TileIndex first_;  // The first tile of the CTA's own queue, which it takes without a claim.
  Pipeline& pipeline_;
  Tiles scheduler_;
  Epilogue epilogue_;
};

// The tile comes as its members, since nvcc cannot name a kernel whose template takes a struct.
template <template <TileShape, class> class EpilogueFor, class Element, int kRows, int kColumns,
          bool kIsPingPong, class EpilogueParams>
__global__ __launch_bounds__((TileShape{kRows, kColumns, kIsPingPong}.threads()),
                             1) void gemm_kernel(const __grid_constant__ GemmParams params,
                                                 const __grid_constant__ EpilogueParams
                                                     epilogue_params) {
  constexpr TileShape kTile{kRows, kColumns, kIsPingPong};
  using Epilogue = EpilogueFor<kTile, Element>;
  extern __shared__ __align__(kSwizzleBytes) std::byte shared_memory[];
  auto& storage = *reinterpret_cast<GemmStorage<kTile, Element, Epilogue>*>(shared_memory);
  Pipeline pipeline({storage.stages, kTile.stages(), kTile.stage_bytes()}, storage.barriers,
                    {0, params.schedule.cluster_size});
  if (threadIdx.x == kTile.consumer_threads()) {
    cute::prefetch_tma_descriptor(&params.x[0]);
    cute::prefetch_tma_descriptor(&params.weights[0]);
  }
  if constexpr (!Epilogue::kNeedsWholeRows) {
    prefetch_queues(params.queues);
  }
  const int seat = Epilogue::kNeedsWholeRows
                       ? take_seat(params.queues, storage.ticket,
                                   [&](int queue) { return params.schedule.units(queue); })
                       : blockIdx.x;
  GemmCta<kTile, Element, Epilogue>(params, epilogue_params, storage, pipeline, seat).run();
}

}  // namespace freenorm::detail
