// FlashNormAttention's short-KV forward pass: K and V stay in shared memory as q goes by.
//
// A CTA has one head. Three identical warpgroups each take a tile from start to finish, so that two
// compute while the third waits for the tensor cores or for the other heads.
#include <cutlass/arch/reg_reconfig.h>

#include "attention/activate.cuh"
#include "attention/peer_cta.cuh"
#include "attention/short_keys/forward_producer.cuh"
#include "attention/tile_norms.cuh"
#include "attention/widen.cuh"
#include "device/built_dtypes.h"

namespace freenorm::detail {
namespace {

// The last warpgroup has the two producers, the scheduler, and a warp that zeroes any padding rows.
constexpr int kThreads = (kShortWarpGroups + 1) * kWarpGroupSize;
constexpr int kConsumerRegisters = 160;
constexpr int kProducerRegisters = 32;
static_assert(kShortWarpGroups * kConsumerRegisters + kProducerRegisters <=
              (kShortWarpGroups + 1) * registers_at_launch(kThreads));

struct ForwardStorage {
  alignas(kSwizzleBytes) ForwardStages stages;
  std::byte panels[kShortWarps][kPanelBytes];
  WarpScalings scalings[kShortWarps];
  ForwardExchange<Queries>::Mailbox mailbox;
  SegmentSource segments;
  int ticket;
  HeadNormStorage<kHeadSize> norms;
  ForwardPipelines pipelines;
};
static_assert(sizeof(ForwardStorage) <= kMaxSharedBytes);

// One consumer warp, which has 16 rows of each of its warpgroup's tiles.
template <class Element, bool kIsBare>
class ForwardConsumer {
  using Rows = Accumulator<kHeadSize>;
  using PackedRows = PackedFragment<kHeadSize>;
  using Keys = KvBlock<Element, kHeadSize>;
  static_assert(kKvBlockKeys == kHeadSize, "Scores and outputs have the same shape.");

 public:
  FREENORM_DEVICE ForwardConsumer(const ShortKeysParams& params,
                                  const AttentionForwardParams& results, ForwardStorage& storage,
                                  const ForwardExchange<Queries>& exchange, int head, int warp)
      : params_(params),
        storage_(storage),
        panel_(storage.panels[warp]),
        options_(params.options.known<kIsBare>()),
        next_(params, storage.stages.queries, storage.pipelines.queries, storage.scalings[warp],
              exchange, warp),
        norms_(params, options_, results, storage.norms, panel_),
        head_(head),
        warp_(warp) {}

  FREENORM_DEVICE void run() {
    QueryTile tile = next_.start();
    while (tile.info.rows > 0) {
      next_.advance();
      info_ = tile.info;
      const PackedRows output = attend(tile);
      // The next tile is read first, so that its reads need not queue behind the stores. This order
      // also spares `advance` a fence: even a warp with no rows to store waits in store_output for
      // reads that come after these.
      tile = next_.read();
      norms_.store_output(place(), output);
      has_new_keys_ = info_.releases_keys();
    }
  }

 private:
  [[nodiscard]] FREENORM_DEVICE RowPlace place() const {
    const Sequences& sequences = params_.schedule.sequences;
    const int row = info_.row + warp_ % kWarpsPerGroup * kWarpRows;
    return {{sequences.batch_entry(info_.sequence), head_, row, 0},
            info_.row + info_.rows,
            sequences.token(info_.sequence, 0)};
  }

  FREENORM_DEVICE PackedRows attend(const QueryTile<Queries>& tile) {
    const PackedRows n = kIsBare ? norms_.quick_pre_norm(tile) : norms_.pre_norm(tile);
    // Only half of q fits in registers, so the other half waits in the panel.
    panel_.write_all(tile.q.part<kPanelColumns>(1));
    Rows scores;
    Keys::start_scores(scores, n, keys_of(info_.kv_count));
    const PerRow<Sums> next_sums = next_.sum();
    with_score_activation(params_.activation, params_.scale, [&](auto activation) {
      // The wait comes after the jump to the activation, so that the product hides that jump.
      finish(scores, info_.kv_count);
      activate(scores, activation);
    });
    const PackedRows probs = pack<Element>(scores);

    // The accumulator starts as n, so the tensor cores either add the inner residual or overwrite
    // it.
    Rows rows = widen<Element>(n);
    Keys::start_values(rows, probs, keys_of(info_.kv_count + 1), options_.inner_residual);
    const Moments next_moments = next_.measure(next_sums);
    finish(rows, info_.kv_count + 1);
    PackedRows q = tile.q;
    q.set_part(1, panel_.read_all());
    if constexpr (kIsBare && kHasPairMath<Element>) {
      return norms_.finish_in_pairs(rows, q, next_, next_moments, place());
    } else {
      return norms_.finish(rows, q, next_, next_moments, place());
    }
  }

  [[nodiscard]] FREENORM_DEVICE const std::byte* keys_of(std::uint32_t kv_count) const {
    if (has_new_keys_) {
      storage_.pipelines.keys.consumer_wait(kv_count);
    }
    return storage_.stages.keys[storage_.pipelines.keys.stage_of(kv_count)];
  }

  FREENORM_DEVICE void finish(Rows& rows, std::uint32_t kv_count) const {
    wgmma_wait(rows);
    storage_.pipelines.keys.consumer_release(kv_count, info_.releases_keys());
  }

  const ShortKeysParams& params_;
  ForwardStorage& storage_;
  Panel<Element> panel_;
  NormOptions options_;
  Lookahead<Element, Queries> next_;
  TileNorms<Element, Queries> norms_;
  int head_;
  int warp_;
  ShortTileInfo info_;
  bool has_new_keys_ = true;
};

template <class Element, bool kIsBare>
__global__ __launch_bounds__(kThreads, 1) void short_attention_forward(
    const __grid_constant__ ShortKeysParams params,
    const __grid_constant__ AttentionForwardParams results) {
  extern __shared__ __align__(kSwizzleBytes) std::byte shared_memory[];
  auto& storage = *reinterpret_cast<ForwardStorage*>(shared_memory);
  const int seat =
      take_seat(params.queues, storage.ticket, [&](int) { return params.schedule.units(); });
  const PeerCta<ForwardExchange<Queries>, kHeadSize, kShortWarps> cta(params, seat, params.heads,
                                                                      storage.mailbox);
  cta.join(
      storage.norms, [&] { storage.pipelines.initialize(); },
      [&] { storage.segments.start(params, seat, [](int) {}); });
  if (cta.warp < kShortWarps) {
    cutlass::arch::warpgroup_reg_alloc<kConsumerRegisters>();
    ForwardConsumer<Element, kIsBare>(params, results, storage, cta.exchange, cta.head(), cta.warp)
        .run();
  } else {
    cutlass::arch::warpgroup_reg_dealloc<kProducerRegisters>();
    ShortForwardProducer producer(params, storage.stages, storage.pipelines, cta.head());
    if (cta.warp == kShortWarps) {
      producer.load_queries();
    } else if (cta.warp == kShortWarps + 1) {
      producer.load_keys();
    } else if (cta.warp == kShortWarps + 2) {
      producer.schedule(storage.segments);
    } else {
      cta.zero_padding(results.output, params.schedule.sequences, params.schedule.peer_groups,
                       lane_index(), kWarpSize);
    }
  }
  cta.leave();
}

}  // namespace

AttentionKernel short_keys_forward_kernel(ShortKeysKind kind) {
  return find_instance<kBuiltDTypes>(kind.dtype, [&]<DType kDType>() {
    using Element = ElementOf<kDType>;
    const auto kernel = kind.is_bare ? short_attention_forward<Element, true>
                                     : short_attention_forward<Element, false>;
    return AttentionKernel{reinterpret_cast<const void*>(kernel), kThreads, sizeof(ForwardStorage)};
  });
}

}  // namespace freenorm::detail
