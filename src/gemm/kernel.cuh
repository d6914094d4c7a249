// The persistent, warp-specialised GEMM that every fusion runs on.
//
// Consumer warpgroups multiply 64 rows each. The last warpgroup has the producer thread and a
// helper warp. A fusion is an epilogue class: see epilogue.cuh.
#pragma once

#include <cooperative_groups.h>
#include <cutlass/arch/reg_reconfig.h>

#include "gemm/epilogue.cuh"
#include "gemm/mainloop.cuh"

namespace freenorm::detail {

template <TileShape kTile, class Epilogue>
struct GemmStorage {
  alignas(kSwizzleBytes) std::byte stages[kTile.stages()][kTile.stage_bytes()];
  typename Epilogue::Storage epilogue;
  PipelineBarriers<kTile.stages()> barriers;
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
template <TileShape kTile, class Element, class Epilogue>
class GemmCta {
 public:
  FREENORM_DEVICE GemmCta(const GemmParams& params,
                          const typename Epilogue::Params& epilogue_params,
                          GemmStorage<kTile, Epilogue>& storage, Pipeline& pipeline)
      : params_(params),
        storage_(storage),
        warp_(uniform_warp_index()),
        work_(params.schedule.assignment(blockIdx.x)),
        pipeline_(pipeline),
        epilogue_(epilogue_params, storage.epilogue, pipeline, params.schedule, work_, warp_) {}

  FREENORM_DEVICE void run() {
    set_up();
    if (is_consumer()) {
      if constexpr (kTile.consumer_warpgroups() > 1) {
        cutlass::arch::warpgroup_reg_alloc<consumer_registers(kTile)>();
      }
      consume();
    } else {
      if constexpr (kTile.consumer_warpgroups() > 1) {
        cutlass::arch::warpgroup_reg_dealloc<kProducerRegisters>();
      }
      if (warp_ == kProducerWarp) {
        elect_one([&] { produce(); });
      } else if (warp_ == kHelperWarp && epilogue_.needs_helper()) {
        help();
      }
    }
    // No CTA may exit while another can still reach into its shared memory.
    if (in_cluster()) {
      cute::cluster_sync();
    }
  }

 private:
  static constexpr int kProducerWarp = kTile.consumer_warps();
  static constexpr int kHelperWarp = kProducerWarp + 1;

  [[nodiscard]] FREENORM_DEVICE bool is_consumer() const { return warp_ < kProducerWarp; }
  [[nodiscard]] FREENORM_DEVICE bool in_cluster() const {
    return params_.schedule.cluster_size > 1;
  }
  [[nodiscard]] FREENORM_DEVICE int early_k_blocks() const {
    return min(params_.k_blocks, kTile.stages());
  }

  [[nodiscard]] FREENORM_DEVICE bool keeps_column() const {
    return Epilogue::kNeedsWholeRows || work_.keeps_column();
  }

  [[nodiscard]] FREENORM_DEVICE TilePlace place(TileIndex tile) const {
    if constexpr (Epilogue::kNeedsWholeRows) {
      return {tile.row * kTile.rows, 0, tile.column * kTile.columns, true};
    } else {
      const auto [linear, column_tile] = params_.linears.locate(tile.column);
      const int columns =
          Loader<kTile, Epilogue>::pairs_linears(params_) ? kTile.columns / 2 : kTile.columns;
      return {tile.row * kTile.rows, linear, column_tile * columns, work_.ends_row(tile)};
    }
  }

  // Calls `function(index, place)` for each of the CTA's tiles.
  template <class Function>
  FREENORM_DEVICE void for_each_tile(Function function) const {
    TileIndex iteration{};
    for (int index = 0; index < work_.tiles; ++index) {
      function(index, place(work_.at(iteration)));
      iteration = Epilogue::kNeedsWholeRows ? TileIndex{index + 1, 0} : work_.after(iteration);
    }
  }

  [[nodiscard]] FREENORM_DEVICE Loader<kTile, Epilogue> loader(Pipeline& pipeline) const {
    return {params_, pipeline, keeps_column() && !epilogue_.shares_pipeline()};
  }

  FREENORM_DEVICE void set_up() {
    if (is_consumer()) {
      epilogue_.prepare();
    } else if (warp_ == kProducerWarp) {
      elect_one([&] {
        cute::prefetch_tma_descriptor(&params_.x[0]);
        cute::prefetch_tma_descriptor(&params_.weights[place(work_.first).linear]);
        storage_.barriers.initialize(kTile.consumer_warps(), params_.schedule.cluster_size);
      });
    }
    // All threads sync. Guards the use of any barrier in the cluster.
    cutlass::arch::fence_barrier_init();
    in_cluster() ? cute::cluster_sync() : __syncthreads();

    if (warp_ == kHelperWarp) {
      elect_one([&] { warm_x(); });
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
        loader(pipeline).load(0, place(work_.first), 0, early_k_blocks());
      });
    }
    // All threads sync, while those loads are in flight. Guards reading what the epilogue set up.
    epilogue_.needs_whole_grid() ? cooperative_groups::this_grid().sync() : __syncthreads();
  }

  // Prefetches the first K-blocks of x into L2. That is safe whatever the previous kernel writes,
  // since L2 is coherent.
  FREENORM_DEVICE void warm_x() const {
#pragma unroll 1
    for (int k_block = 0; k_block < params_.warm_k_blocks; ++k_block) {
      const int row_tile = work_.at({k_block / params_.k_blocks, 0}).row;
      if (row_tile < params_.schedule.row_tiles) {
        tma_prefetch(params_.x[0], {row_tile * kTile.rows, k_block % params_.k_blocks * kBlockK});
      }
    }
  }

  FREENORM_DEVICE void produce() {
    const Loader<kTile, Epilogue> operands = loader(pipeline_);
    pipeline_.skip(early_k_blocks());
    for_each_tile([&](int index, TilePlace tile) {
      operands.load(index, tile, index == 0 ? early_k_blocks() : 0, params_.k_blocks);
      epilogue_.load(tile);
    });
  }

  FREENORM_DEVICE void help() {
    for_each_tile([&](int, TilePlace tile) { epilogue_.help(tile, params_.k_blocks); });
  }

  FREENORM_DEVICE void consume() {
    Mainloop<kTile, Element, Epilogue> mainloop(params_, pipeline_, epilogue_, warp_);
    const WarpGroupInterleave& interleave =
        params_.interleave.warpgroups[warp_ / kWarpsPerGroup % 2];
    mainloop.begin();
    for_each_tile([&](int index, TilePlace tile) FREENORM_INLINE_LAMBDA {
      epilogue_.hold(mainloop.finish(), tile);
      if (index + 1 < work_.tiles) {
        mainloop.begin();
      }
      epilogue_.store_held(
          [&](int epilogue_step) { mainloop.advance_to(interleave.due(epilogue_step)); });
    });
    cute::warpgroup_wait<0>();  // Nothing is in flight, but ptxas cannot see that.
    tma_store_wait();
  }

  const GemmParams& params_;
  GemmStorage<kTile, Epilogue>& storage_;
  int warp_;
  Assignment work_;
  Pipeline& pipeline_;
  Epilogue epilogue_;
};

// The tile comes as two numbers, since nvcc cannot name a kernel whose template takes a struct.
template <template <TileShape, class> class EpilogueFor, class Element, int kRows, int kColumns,
          class EpilogueParams>
__global__ __launch_bounds__((TileShape{kRows, kColumns}.threads()), 1) void gemm_kernel(
    const __grid_constant__ GemmParams params,
    const __grid_constant__ EpilogueParams epilogue_params) {
  constexpr TileShape kTile{kRows, kColumns};
  using Epilogue = EpilogueFor<kTile, Element>;
  extern __shared__ __align__(kSwizzleBytes) std::byte shared_memory[];
  auto& storage = *reinterpret_cast<GemmStorage<kTile, Epilogue>*>(shared_memory);
  Pipeline pipeline({storage.stages, kTile.stages(), kTile.stage_bytes()}, storage.barriers,
                    {0, params.schedule.cluster_size});
  GemmCta<kTile, Element, Epilogue>(params, epilogue_params, storage, pipeline).run();
}

}  // namespace freenorm::detail
