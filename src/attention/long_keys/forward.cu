// FlashNormAttention's long-KV forward pass: n stays in registers as K and V go by.
//
// A CTA has one head of a work tile's queries, and each of two warpgroups has a tile of them. As in
// FlashAttention-3, one KV block's scores become probs while the tensor cores multiply the previous
// block's probs by V.
#include <cutlass/arch/reg_reconfig.h>

#include "attention/activate.cuh"
#include "attention/long_keys/forward_producer.cuh"
#include "attention/long_keys/kinds.cuh"
#include "attention/masks/lane_mask.cuh"
#include "attention/masks/score_dropout.cuh"
#include "attention/peer_cta.cuh"
#include "attention/softmax.cuh"
#include "attention/store_part.cuh"
#include "attention/tile_norms.cuh"

namespace freenorm::detail {
namespace {

template <int kSize>
struct ForwardStorage {
  using Exchange = ForwardExchange<typename LongForwardProducer<kSize>::Queries>;

  LongForwardProducer<kSize> producer;
  // A warp keeps its q here for the outer residual, and then stores through its first panel.
  std::byte kept_tiles[kLongWarpGroups][HeadShape<kSize>::kTileBytes];
  WarpScalings scalings[kLongConsumerWarps];
  typename Exchange::Mailbox mailbox;
  HeadNormStorage<kSize> norms;
  int ticket;
};
static_assert(sizeof(ForwardStorage<kLargeHead>) <= kMaxSharedBytes);

// One consumer warp, which has 16 rows of each of its warpgroup's tiles.
template <class Element, int kSize, bool kSoftmax, bool kDrops, bool kSplits>
class ForwardConsumer {
  using Storage = ForwardStorage<kSize>;
  using Queries = typename LongForwardProducer<kSize>::Queries;
  using Keys = KvBlock<Element, kSize>;
  using Rows = Accumulator<kSize>;
  using PackedRows = PackedFragment<kSize>;
  using Scores = Accumulator<kKvBlockKeys>;
  using Dropped = ScoreDropout<kKvBlockKeys, RowsAre::kQueries, kDrops>;

 public:
  FREENORM_DEVICE ForwardConsumer(const LongKeysParams& params, const LongKeysResults& results,
                                  Storage& storage, const typename Storage::Exchange& exchange,
                                  int warp)
      : params_(params),
        results_(results),
        producer_(storage.producer),
        first_row_(warp % kWarpsPerGroup * kWarpRows),
        warpgroup_(warp / kWarpsPerGroup),
        panels_(storage.kept_tiles[warp / kWarpsPerGroup] + first_row_ * kLineBytes),
        next_(params, producer_.tiles, producer_.queries, storage.scalings[warp], exchange, warp),
        norms_(params, params.options, results, storage.norms, Panel<Element>(panels_)) {}

  FREENORM_DEVICE void run() {
    QueryTile tile = next_.start();
    if (warpgroup_ == 1) {
      pingpong_arrive();
    }
    while ((info_ = as_uniform_struct(tile.info)).kv_blocks > 0) {
      next_.advance();
      if constexpr (kSplits) {
        tile = leave_part(tile);
      } else {
        tile = write_output(tile);
      }
    }
    if (warpgroup_ == 0) {
      pingpong_wait();
    }
  }

 private:
  // The two warpgroups play ping-pong: they take turns to start their products, so that one
  // computes probs while the tensor cores serve the other. Each waits at a barrier of its own, at
  // which the other arrives.
  FREENORM_DEVICE void pingpong_wait() const {
    cutlass::arch::NamedBarrier::sync(kLongConsumerWarps * kWarpSize, warpgroup_);
  }
  FREENORM_DEVICE void pingpong_arrive() const {
    cutlass::arch::NamedBarrier::arrive(kLongConsumerWarps * kWarpSize, 1 - warpgroup_);
  }

  [[nodiscard]] FREENORM_DEVICE RowPlace place() const {
    const Span& queries = info_.queries;
    return {{queries.entry, info_.head, queries.length + info_.position + first_row_, 0},
            queries.length,
            queries.token};
  }

  // write_output and leave_part each return the next tile.
  FREENORM_DEVICE QueryTile<Queries> write_output(const QueryTile<Queries>& tile) {
    PanelRow<Element>(panels_).write_all(tile.q);
    const PackedRows n = kSoftmax ? norms_.pre_norm(tile) : norms_.quick_pre_norm(tile);
    OnlineSoftmax softmax = OnlineSoftmax::of_scale(params_.scale);
    Moments next_moments;
    Rows rows = attend(n, softmax, [&] { next_moments = next_.measure(next_.sum()); });
    const PackedRows q = PanelRow<Element>(panels_).template read_all<kSize>();
    if constexpr (kSoftmax) {
      complete(rows, softmax, n);
    }
    const PackedRows output = norms_.finish(rows, q, next_, next_moments, place());
    // The read precedes the stores for the reasons in short_keys/forward.cu.
    const QueryTile<Queries> next = next_.read();
    norms_.store_output(place(), output);
    return next;
  }

  FREENORM_DEVICE QueryTile<Queries> leave_part(const QueryTile<Queries>& tile) {
    OnlineSoftmax softmax = OnlineSoftmax::of_scale(params_.scale);
    Rows rows = attend(tile.q, softmax, [] {});
    const RowRun run{info_.queries, info_.head, info_.position + first_row_};
    if constexpr (kSoftmax) {
      store_total(results_.parts, info_.split, run,
                  softmax.finish(rows, params_.dropout.kept_factor));
    }
    store_part(results_.parts, info_.split, run, rows);
    return next_.start();
  }

  // Calls `meanwhile` during the last product.
  template <class Meanwhile>
  FREENORM_DEVICE Rows attend(const PackedRows& n, OnlineSoftmax& softmax, Meanwhile meanwhile) {
    Dropped dropout = wait_for_keys(count_);
    Scores scores = {};
    pingpong_wait();
    Keys::start_scores(scores, n, kv_block(count_));
    pingpong_arrive();
    // The accumulator starts as n, so the tensor cores either add the inner residual or overwrite
    // it. Softmax adds the residual later, after its division.
    Rows rows = unpack<Element>(n);
    fence_operand(rows);
    bool accumulates = !kSoftmax && params_.options.inner_residual;
    finish_probs<0>(scores, count_, dropout, softmax);
    wait_for_kv_block(count_ + 1);
    PackedFragment<kKvBlockKeys> probs = pack<Element>(scores);

    const auto start_values = [&] {
      if constexpr (kSoftmax) {
        softmax.rescale(rows);
      }
      Keys::start_values(rows, probs, kv_block(count_ + 1), std::exchange(accumulates, true));
    };
#pragma unroll 1
    for (int later = 1; later < info_.kv_blocks; ++later, count_ += 2) {
      dropout = wait_for_keys(count_ + 2);
      pingpong_wait();
      Keys::start_scores(scores, n, kv_block(count_ + 2));
      start_values();
      pingpong_arrive();
      finish_probs<1>(scores, count_ + 2, dropout, softmax);
      fence_operand(scores);
      // This wait's loop keeps ptxas from moving the wait for `rows` above the probs.
      wait_for_kv_block(count_ + 3);
      finish<0>(rows, count_ + 1);
      probs = pack<Element>(scores);
    }
    start_values();
    meanwhile();
    finish<0>(rows, count_ + 1);
    count_ += 2;
    return rows;
  }

  // Waits for a block of K. Dropout's generator runs now, while the scores' registers are free.
  [[nodiscard]] FREENORM_DEVICE Dropped wait_for_keys(std::uint32_t count) const {
    wait_for_kv_block(count);
    return {params_.dropout,
            {info_.head, info_.queries.token, info_.position + first_row_, kv_ref(count).position}};
  }

  // Waits for a KV block's scores, and turns them into their probs.
  template <int kPending>
  FREENORM_DEVICE void finish_probs(Scores& scores, std::uint32_t count, const Dropped& dropout,
                                    OnlineSoftmax& softmax) const {
    const KvBlockRef keys = kv_ref(count);  // The products hide this read.
    finish<kPending>(scores, count);
    const int first = info_.position + first_row_;
    if constexpr (kSoftmax) {
      OnlineSoftmax::apply_sign(scores, params_.scale);
    }
    if (__any_sync(kWholeWarp, keys.is_cut)) {
      LaneMask seen(params_.mask.by_query, keys.bit_set);
      seen &= LaneMask([&](int row) {
        const Range columns = params_.window.columns_seen(first + row, keys.position);
        return Range{max(columns.begin, -info_.keys - keys.position), columns.end};
      });
      seen.hide(scores, kSoftmax ? -INFINITY : 0);  // Each activation is zero at zero.
    }
    if constexpr (kSoftmax) {
      softmax.to_probs(scores);
    } else {
      with_score_activation(params_.activation, params_.scale,
                            [&](auto activation) { activate(scores, activation); });
    }
    if constexpr (kDrops) {
      dropout.hide(scores);
      if constexpr (!kSoftmax) {  // Softmax applies the factor with its division.
        scale_rows(scores, PerRow<float>{params_.dropout.kept_factor, params_.dropout.kept_factor});
      }
    }
  }

  // Turns softmax's running sums into the post-norm's input.
  FREENORM_DEVICE void complete(Rows& rows, const OnlineSoftmax& softmax,
                                const PackedRows& n) const {
    const float lse = softmax.finish(rows, params_.dropout.kept_factor).lse(softmax.rate());
    if (results_.lse != nullptr) {
      norms_.record(results_.lse + info_.head * params_.tokens, place(), lse);
    }
    norms_.save(results_.attended, place(), rows);
    if (params_.options.inner_residual) {
      rows.for_each([&](float2& pair, int group, int half) {
        pair += unpack<Element>(n.pairs[group][half]);
      });
    }
  }

  FREENORM_DEVICE void wait_for_kv_block(std::uint32_t count) const {
    producer_.keys.consumer_wait(count);
  }

  [[nodiscard]] FREENORM_DEVICE const std::byte* kv_block(std::uint32_t count) const {
    return producer_.kv_blocks[producer_.keys.stage_of(count)];
  }

  [[nodiscard]] FREENORM_DEVICE const KvBlockRef& kv_ref(std::uint32_t count) const {
    return producer_.kv_refs[producer_.keys.stage_of(count)];
  }

  template <int kPending, int kColumns>
  FREENORM_DEVICE void finish(Accumulator<kColumns>& product, std::uint32_t count) const {
    wgmma_wait<kPending>(product);
    producer_.keys.consumer_release(count);
  }

  const LongKeysParams& params_;
  const LongKeysResults& results_;
  LongForwardProducer<kSize>& producer_;
  int first_row_;
  int warpgroup_;
  std::byte* panels_;
  Lookahead<Element, Queries> next_;
  TileNorms<Element, Queries, Columns::kOfTheView> norms_;
  LongTileInfo info_;
  std::uint32_t count_ = 0;  // The pipeline count of the K whose V is multiplied next.
};

template <class Element, int kSize, bool kSoftmax, bool kDrops, bool kSplits>
__global__ __launch_bounds__(kLongThreads, 1) void long_attention_forward(
    const __grid_constant__ LongKeysParams params,
    const __grid_constant__ LongKeysResults results) {
  using Storage = ForwardStorage<kSize>;
  extern __shared__ __align__(kSwizzleBytes) std::byte shared_memory[];
  auto& storage = *reinterpret_cast<Storage*>(shared_memory);
  const int seat = take_seat(params.queues, storage.ticket, slots_in_queue(params));
  const PeerCta<typename Storage::Exchange, kSize, kLongConsumerWarps> cta(
      params, seat, params.peer_count, storage.mailbox);
  cta.join(storage.norms, [&] { storage.producer.initialize(); }, [] {});
  if (cta.warp < kLongConsumerWarps) {
    cutlass::arch::warpgroup_reg_alloc<kLongConsumerRegisters>();
    ForwardConsumer<Element, kSize, kSoftmax, kDrops, kSplits>(params, results, storage,
                                                               cta.exchange, cta.warp)
        .run();
  } else {
    cutlass::arch::warpgroup_reg_dealloc<kLongProducerRegisters>();
    if (cta.warp == kLongConsumerWarps) {
      storage.producer.load_queries(params, seat, cta.peers.rank);
    } else if (cta.warp == kLongConsumerWarps + 1) {
      storage.producer.load_keys(params);
    } else {
      cta.zero_padding(results.output, params.queries, gridDim.x / params.peer_count,
                       kLongThreads - 1 - threadIdx.x, 2 * kWarpSize);
    }
  }
  cta.leave();
}

}  // namespace

AttentionKernel long_keys_forward_kernel(LongKeysKind kind) {
  return with_kind(kind, [&]<class Element, int kSize, bool kSoftmax, bool kDrops>() {
    const auto kernel = kind.splits
                            ? long_attention_forward<Element, kSize, kSoftmax, kDrops, true>
                            : long_attention_forward<Element, kSize, kSoftmax, kDrops, false>;
    return AttentionKernel{reinterpret_cast<const void*>(kernel), kLongThreads,
                           sizeof(ForwardStorage<kSize>)};
  });
}

}  // namespace freenorm::detail
