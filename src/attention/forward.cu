// FlashNormAttention's forward pass for short keys: K and V stay in shared memory as q goes by.
//
// A CTA has one head. Three identical warpgroups each take a tile from start to finish, so that two
// compute while the third waits for the tensor cores or for the other heads. A warpgroup measures
// its next tile during this one's first product, and hears from the other heads during the second.
#include <cutlass/arch/reg_reconfig.h>

#include "attention/forward_lookahead.cuh"
#include "attention/score_activation.h"
#include "attention/team_cta.cuh"
#include "attention/token_writer.cuh"
#include "hopper/wgmma.cuh"

namespace freenorm::detail {
namespace {

// The last warpgroup has the two producers, and two warps that zero any padding rows.
constexpr int kThreads = (kAttentionGroups + 1) * kWarpGroupSize;
constexpr int kConsumerRegisters = 160;
constexpr int kProducerRegisters = 32;
static_assert(kAttentionGroups * kConsumerRegisters + kProducerRegisters <=
              (kAttentionGroups + 1) * registers_at_launch(kThreads));

struct ForwardStorage {
  alignas(kSwizzleBytes) ForwardStages stages;
  std::byte panels[kAttentionWarps][kPanelBytes];
  RowNotes notes[kAttentionWarps];
  Share share;
  HeadNormStorage norms;
  ForwardSignals signals;
};
static_assert(sizeof(ForwardStorage) <= kMaxSharedBytes);

// One warp's 16 rows of its warpgroup's tiles.
template <class Element>
class ForwardConsumer {
  using Rows = Accumulator<kHeadSize>;
  using PackedRows = PackedFragment<kHeadSize>;
  static_assert(kMaxKeys == kHeadSize, "Scores and outputs take turns in one accumulator.");

 public:
  FREENORM_DEVICE ForwardConsumer(const AttentionParams& params,
                                  const AttentionForwardParams& results, ForwardStorage& storage,
                                  const HeadExchange& exchange, int head, int warp)
      : params_(params),
        results_(results),
        storage_(storage),
        exchange_(exchange),
        next_(params, storage.stages, storage.signals, storage.notes[warp], warp),
        options_(params.options),
        head_(head),
        warp_(warp) {}

  FREENORM_DEVICE void run() {
    next_.measure(exchange_);
    next_.complete(exchange_);
    QueryTile tile = next_.read();
    hand_to_copy_engine();
    while (tile.ticket.rows > 0) {
      next_.advance();
      ticket_ = tile.ticket;
      const PackedRows output = attend(tile);
      // In this order, the reads need not queue behind the stores. Nor does `advance` need a fence:
      // even a warp with no rows to store waits here for reads that come after these.
      tile = next_.read();
      store(results_.output, output);
      has_new_keys_ = ticket_.releases_keys();
    }
  }

 private:
  [[nodiscard]] FREENORM_DEVICE int first_row() const { return warp_ % kWarpsPerGroup * kWarpRows; }

  FREENORM_DEVICE PackedRows attend(const QueryTile& tile) {
    Rows rows;
    start<Major::K>(rows, pre_norm(tile), ticket_.key_turn, false);
    next_.measure(exchange_);
    with_score_activation(params_.activation, params_.scale, [&](auto activation) {
      finish(rows, ticket_.key_turn);  // Only here, so that the product hides the jump.
      rows.for_each(
          [&](float2& pair, int, int) { pair = {activation(pair.x), activation(pair.y)}; });
    });
    const PerRow<RowScaling> scalings = next_.scalings();  // They are still this tile's.
    const PackedRows weights = pack<Element>(rows);

    // The tensor cores add the inner residual. There were no registers in which it could wait.
    if (options_.inner_residual) {
      rows = options_.has_pre_norm ? normalized(tile.q, scalings) : unpack<Element>(tile.q);
    }
    start<Major::MN>(rows, weights, ticket_.key_turn + 1, options_.inner_residual);
    if (results_.saves) {
      record(results_.statistics.pre_mean, scalings.own().mean);
      record(results_.statistics.pre_rstd, scalings.own().rstd);
    }
    next_.complete(exchange_);
    finish(rows, ticket_.key_turn + 1);
    return with_residual(rows, post_norm(rows), tile.q);
  }

  [[nodiscard]] FREENORM_DEVICE PackedRows pre_norm(const QueryTile& tile) const {
    if (!options_.has_pre_norm) {
      __syncwarp();  // Or both branches would pay for the copy.
      return tile.q;
    }
    Rows n = normalized(tile.q, tile.scalings);
    return pack<Element>(n);
  }

  [[nodiscard]] FREENORM_DEVICE Rows normalized(const PackedRows& q,
                                                PerRow<RowScaling> scalings) const {
    Rows rows = unpack<Element>(q);
    with_normalizer(scalings, [&](auto normalize) { normalize(rows); });
    if (options_.has_pre_affine) {
      for_each_strip(
          rows, [&](Strip& strip, int group) { storage_.norms.apply_pre_affine(strip, group); });
    }
    return rows;
  }

  template <Major kMajor>
  FREENORM_DEVICE void start(Rows& rows, const PackedRows& a, std::uint32_t key_turn,
                             bool accumulate) const {
    if (has_new_keys_) {
      storage_.signals.keys.wait_until_full(key_turn);
    }
    const BoxDescriptor b(storage_.stages.keys[storage_.signals.keys.stage_of(key_turn)]);
    start_boxes<Element, kHeadBoxes, kMajor>(
        rows, [&](int box) { return a.template part<kBoxEdge>(box); },
        [&](int box) { return b + box * kTileBytes; }, accumulate);
  }

  FREENORM_DEVICE void finish(Rows& rows, std::uint32_t key_turn) const {
    wait_for_multiplies(rows);
    storage_.signals.keys.release(key_turn, ticket_.releases_keys());
  }

  FREENORM_DEVICE float post_norm_rstd(Rows& rows) {
    const Sums own = own_sums(rows, false);
    exchange_.send(own);
    return rstd({params_.columns, 0, exchange_.receive(own).squares}, params_.post_norm.eps);
  }

  // Returns what `tile` must still be multiplied by.
  FREENORM_DEVICE PerRow<float> post_norm(Rows& tile) {
    float own_rstd = options_.has_post_norm ? post_norm_rstd(tile) : 1;
    if (results_.saves || options_.has_post_gain) {
      record(results_.statistics.post_rstd, own_rstd);
      scale_rows(tile, own_rstd);
      own_rstd = 1;
      if (results_.normalized.data != nullptr) {
        store(results_.normalized, pack<Element>(tile));
      }
      if (options_.has_post_gain) {
        for_each_strip(
            tile, [&](Strip& strip, int group) { storage_.norms.post_gain.scale(strip, group); });
      }
    }
    return share_in_quad(own_rstd);
  }

  FREENORM_DEVICE PackedRows with_residual(Rows& rows, PerRow<float> scales,
                                           const PackedRows& q) const {
    PackedRows output;
    with_flag(options_.outer_residual, [&](auto adds_q) {
      rows.for_each([&](float2 pair, int group, int half) {
        const float2 residual = adds_q ? unpack<Element>(q.pairs[group][half]) : float2{};
        const float scale = scales.half[half];
        output.pairs[group][half] =
            pack<Element>(float2{fmaf(pair.x, scale, residual.x), fmaf(pair.y, scale, residual.y)});
      });
    });
    return output;
  }

  FREENORM_DEVICE void store(const Heads& result, const PackedRows& rows) const {
    const int entry = params_.schedule.sequences.batch_entry(ticket_.sequence);
    RowWriter<Element>(result, {entry, head_, ticket_.row + first_row(), 0},
                       ticket_.rows - first_row(), Panel<Element>(storage_.panels[warp_]))
        .store([&](int box) { return rows.template part<kBoxEdge>(box); });
  }

  FREENORM_DEVICE void record(float* statistic, float own) const {
    const int row = first_row() + own_row(fresh_lane_index());
    if (statistic != nullptr && head_ == 0 && row < ticket_.rows) {
      statistic[params_.schedule.sequences.token(ticket_.sequence, ticket_.row + row)] = own;
    }
  }

  const AttentionParams& params_;
  const AttentionForwardParams& results_;
  ForwardStorage& storage_;
  HeadExchange exchange_;
  Lookahead<Element> next_;
  BlockOptions options_;
  int head_;
  int warp_;
  Ticket ticket_;
  bool has_new_keys_ = true;
};

template <class Element>
__global__ __launch_bounds__(kThreads, 1) void attention_forward(
    const __grid_constant__ AttentionParams params,
    const __grid_constant__ AttentionForwardParams results) {
  extern __shared__ __align__(kSwizzleBytes) std::byte shared_memory[];
  auto& storage = *reinterpret_cast<ForwardStorage*>(shared_memory);
  const TeamCta cta(params, storage.norms);
  cta.join(storage.norms, storage.share, [&] { storage.signals.initialize(); });
  if (cta.warp < kAttentionWarps) {
    cutlass::arch::warpgroup_reg_alloc<kConsumerRegisters>();
    ForwardConsumer<Element>(params, results, storage, cta.exchange, cta.head(), cta.warp).run();
  } else {
    cutlass::arch::warpgroup_reg_dealloc<kProducerRegisters>();
    ForwardProducer producer(params, storage.stages, storage.signals, cta.head());
    if (cta.warp == kAttentionWarps) {
      producer.load_queries(storage.share);
    } else if (cta.warp == kAttentionWarps + 1) {
      producer.load_keys(storage.share);
    } else {
      cta.zero_padding(results.output, kThreads - 1 - threadIdx.x, 2 * kWarpSize);
    }
  }
  cta.leave();
}

}  // namespace

AttentionKernel attention_forward_kernel(DType dtype) {
  auto* function =
      dtype == DType::kBFloat16 ? attention_forward<BFloat16> : attention_forward<Float16>;
  return {reinterpret_cast<const void*>(function), kThreads, sizeof(ForwardStorage)};
}

}  // namespace freenorm::detail
