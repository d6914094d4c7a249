// The long-KV backward pass of the attention alone. Streaming kernels run the norms around it.
//
// A CTA owns a KV block, and loops over the tiles of queries that see it. The products are those of
// the short-KV kernel, but a CTA finds only a part of the gradient of n, which it adds to sums in
// global memory.
#include <cutlass/arch/reg_reconfig.h>

#include "attention/activate.cuh"
#include "attention/long_keys/backward_parts.cuh"
#include "attention/long_keys/backward_producer.cuh"
#include "attention/long_keys/kinds.cuh"
#include "attention/masks/score_dropout.cuh"
#include "attention/padding.cuh"
#include "attention/row_writer.cuh"
#include "attention/store_part.cuh"
#include "norm/fragment_norm.cuh"
#include "scheduler/peer_group.cuh"

namespace freenorm::detail {
namespace {

// One consumer warp, which owns 16 keys of the CTA's KV block.
template <class Element, int kSize, bool kSoftmax, bool kDrops>
class KvBlockOwner {
  using Keys = KvBlock<Element, kSize>;
  using Dropped = ScoreDropout<kTileRows, RowsAre::kKeys, kDrops>;

 public:
  FREENORM_DEVICE KvBlockOwner(const LongKeysParams& params, const LongKeysGradients& grads,
                               BackwardBuffers<kSize>& buffers, int warp)
      : params_(params),
        grads_(grads),
        buffers_(buffers),
        parts_(buffers, grads.needs_grad_n, warp),
        warp_(warp),
        warpgroup_(warp / kWarpsPerGroup) {}

  FREENORM_DEVICE void run() {
    buffers_.work_tiles.for_each([&](const BackwardWorkTile& work_tile) FREENORM_INLINE_LAMBDA {
      grad_k_ = {};
      grad_v_ = {};
      fence_operand(grad_k_);
      fence_operand(grad_v_);
      if (work_tile.places > 0) {
        differentiate(work_tile);
      }
      if constexpr (kDrops) {
        scale_rows(grad_v_, kept_factors());
      }
      const Panel<Element> panel = parts_.borrow_panel();
      store(grads_.grad_v, grads_.grad_v_parts, work_tile, grad_v_, panel);
      store(grads_.grad_k, grads_.grad_k_parts, work_tile, grad_k_, panel);
    });
  }

 private:
  [[nodiscard]] FREENORM_DEVICE PerRow<float> kept_factors() const {
    return {params_.dropout.kept_factor, params_.dropout.kept_factor};
  }

  FREENORM_DEVICE void differentiate(const BackwardWorkTile& work_tile) {
    buffers_.kv_pipeline.consumer_wait(kv_count_);
#pragma unroll 1
    for (int left = work_tile.places * work_tile.q_heads.size(); left > 0; --left) {
      process_q_tile(work_tile);
      ++q_tile_count_;
    }
    parts_.finish_work_tile(q_tile_count_ - 1,
                            [&] { buffers_.kv_pipeline.consumer_release(kv_count_++); });
  }

  FREENORM_DEVICE void process_q_tile(const BackwardWorkTile& work_tile) {
    buffers_.tile_pipeline.consumer_wait(q_tile_count_);
    const std::uint32_t stage = buffers_.tile_pipeline.stage_of(q_tile_count_);
    const auto& tile = buffers_.tiles[stage];
    const QueryTileRef q_tile = buffers_.q_tiles[stage];
    const Dropped dropout(params_.dropout, {q_tile.head, work_tile.queries.token, q_tile.position,
                                            work_tile.position + warp_ * kWarpRows});
    Square scores = {};
    Square gradient = {};
    to_probs(scores, gradient, buffers_.terms[stage], dropout, [&] {
      Keys::start_with_tile(scores, buffers_.k, warpgroup_, tile.n);
      Keys::start_with_tile(gradient, buffers_.v, warpgroup_, tile.grad_z);
    });
    mask(scores, gradient, work_tile, q_tile);
    const PackedPanel probs = pack<Element>(scores);
    const PackedPanel grad_scores = pack<Element>(gradient);
    parts_.template process_q_tile<2>(work_tile, q_tile, q_tile_count_, grad_scores, [&] {
      start_adding(grads_.grad_v, grad_v_, probs, tile.grad_z);
      start_adding(grads_.grad_k, grad_k_, grad_scores, tile.n);
    });
    wgmma_wait(grad_v_);
    fence_operand(grad_k_);
    buffers_.tile_pipeline.consumer_release(q_tile_count_);
  }

  // Calls `start` to begin the products for the scores and for the gradient of the probs. Then
  // turns those into the probs and the gradient of the scores. The probs lack dropout's
  // factor, which grad_v gets at the end.
  template <class Start>
  FREENORM_DEVICE void to_probs(Square& scores, Square& gradient, const TileTerms& terms,
                                const Dropped& dropout, Start start) const {
    const bool drops = Dropped::applies(params_.dropout);
    if constexpr (kSoftmax) {
      // The LSE is read first: behind the products, a read of shared memory takes hundreds of
      // cycles.
      ColumnVector<kTileRows>::Entry entries[Square::kGroups / Strip::kGroups];
      for_each_strip(scores,
                     [&](Strip&, int group) { entries[group / 2] = terms.lse.read(group); });
      start();
      const float scale = params_.scale;
      wgmma_wait<1>(scores);
      for_each_strip(scores, [&](Strip& strip, int group) {
        entries[group / 2].apply(strip, [&](float score, float term, int) {
          return exp2f(fmaf(score, scale * kLog2E, term));
        });
        entries[group / 2] = terms.scaled_dots.read(group);
      });
      wgmma_wait(gradient);
      if (drops) {
        dropout.hide(gradient);
      }
      const float kept_scale = scale * params_.dropout.kept_factor;
      for_each_strip(gradient, [&](Strip& strip, int group) {
        entries[group / 2].apply(
            strip, [&](float g, float term, int) { return fmaf(g, kept_scale, term); });
        strip = strip * scores.strip(group);
      });
    } else {
      start();
      with_score_activation(params_.activation, params_.scale, [&](auto activation) {
        // The waits come after the jump to the activation, so that the products hide that jump.
        wgmma_wait(scores);
        wgmma_wait(gradient);
        activate(scores, gradient, activation);
      });
      if (drops) {
        dropout.hide(gradient);
        scale_rows(gradient, kept_factors());
      }
    }
    if (drops) {
      dropout.hide(scores);
    }
  }

  // Applies both masks. The zeros that TMA loads before a sequence's first key need masking
  // only under softmax, since every activation is zero at zero.
  FREENORM_DEVICE void mask(Square& probs, Square& gradient, const BackwardWorkTile& work_tile,
                            const QueryTileRef& q_tile) const {
    const WindowMask window = params_.window.transposed();
    const int first = work_tile.position + warp_ * kWarpRows;
    const bool is_cut =
        window.cuts({first, first + kWarpRows}, {q_tile.position, q_tile.position + kTileRows}) ||
        (kSoftmax && first < -work_tile.keys.length) || q_tile.bit_set != kNoBits;
    if (__any_sync(kWholeWarp, is_cut)) {
      LaneMask seen(params_.mask.by_key, q_tile.bit_set);
      seen &= LaneMask([&](int row) {
        return first + row < -work_tile.keys.length
                   ? Range{}
                   : window.columns_seen(first + row, q_tile.position);
      });
      seen.hide(probs, 0);
      seen.hide(gradient, 0);
    }
  }

  static FREENORM_DEVICE void start_adding(const Heads& result, Accumulator<kSize>& total,
                                           const PackedPanel& a, const std::byte* tile) {
    result.data != nullptr ? Keys::start_adding(total, a, tile, true) : wgmma_commit_empty();
  }

  FREENORM_DEVICE void store(const Heads& result, const SplitParts& parts,
                             const BackwardWorkTile& work_tile, const Accumulator<kSize>& total,
                             Panel<Element> panel) const {
    if (parts.exist()) {
      store_part(parts, work_tile.split,
                 {work_tile.keys, work_tile.head, work_tile.position + warp_ * kWarpRows}, total);
    } else if (result.data != nullptr) {
      RowWriter<Element, Columns::kOfTheView>(result, work_tile.coord(warp_ * kWarpRows),
                                              work_tile.keys.length, panel)
          .store(total);
    }
  }

  const LongKeysParams& params_;
  const LongKeysGradients& grads_;
  BackwardBuffers<kSize>& buffers_;
  GradientParts<Element, kSize> parts_;
  int warp_;
  int warpgroup_;
  // The warp's counts in kv_pipeline and in tile_pipeline.
  std::uint32_t kv_count_ = 0;
  std::uint32_t q_tile_count_ = 0;
  Accumulator<kSize> grad_k_;
  Accumulator<kSize> grad_v_;
};

template <class Element, int kSize, bool kSoftmax, bool kDrops>
__global__ __launch_bounds__(kLongThreads, 1) void long_attention_backward(
    const __grid_constant__ LongKeysParams params,
    const __grid_constant__ LongKeysGradients grads) {
  extern __shared__ __align__(kSwizzleBytes) std::byte shared_memory[];
  auto& buffers = *reinterpret_cast<BackwardBuffers<kSize>*>(shared_memory);
  const int warp = uniform_warp_index();
  __builtin_assume(warp >= 0);
  prefetch_queues(params.queues);
  if (threadIdx.x == 0) {
    buffers.initialize();
    cutlass::arch::fence_barrier_init();
  }
  cudaGridDependencySynchronize();
  __syncthreads();  // Guards the use of the barriers.
  if (warp < kLongConsumerWarps) {
    cutlass::arch::warpgroup_reg_alloc<kLongConsumerRegisters>();
    // The consumers zero the padding while the first KV block is on its way.
    constexpr int kThreads = kLongConsumerWarps * kWarpSize;
    const PaddingShare share{0, 1, static_cast<int>(blockIdx.x * kThreads + threadIdx.x),
                             static_cast<int>(gridDim.x * kThreads)};
    zero_padding<kSize>(grads.grad_q, params.queries, share);
    zero_padding<kSize>(grads.grad_k, params.keys, share);
    zero_padding<kSize>(grads.grad_v, params.keys, share);
    KvBlockOwner<Element, kSize, kSoftmax, kDrops>(params, grads, buffers, warp).run();
  } else {
    cutlass::arch::warpgroup_reg_dealloc<kLongProducerRegisters>();
    LongBackwardProducer<kSize, kSoftmax> producer(params, grads, buffers);
    if (warp < kLongConsumerWarps + kLongWarpGroups) {
      producer.add_sums(warp - kLongConsumerWarps);
    } else if (warp == kLongConsumerWarps + kLongWarpGroups) {
      producer.load_tiles();
    } else {
      producer.load_keys();
    }
  }
}

}  // namespace

AttentionKernel long_keys_backward_kernel(LongKeysKind kind) {
  return with_kind(kind, [&]<class Element, int kSize, bool kSoftmax, bool kDrops>() {
    return AttentionKernel{
        reinterpret_cast<const void*>(long_attention_backward<Element, kSize, kSoftmax, kDrops>),
        kLongThreads, sizeof(BackwardBuffers<kSize>)};
  });
}

}  // namespace freenorm::detail
