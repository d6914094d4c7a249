// FlashNormAttention's forward pass for short keys: K and V stay in shared memory as q goes by.
//
// A CTA has one head. Three identical warpgroups each take a tile from start to finish, so that two
// compute while the third waits for the tensor cores or for the other heads.
#include <cutlass/arch/reg_reconfig.h>

#include "attention/forward_feed.cuh"
#include "attention/score_activation.h"
#include "attention/team_cta.cuh"
#include "attention/token_writer.cuh"
#include "hopper/wgmma.cuh"

namespace freenorm::detail {
namespace {

// The last warpgroup has the producer, and three warps that zero any padding rows.
constexpr int kThreads = (kAttentionGroups + 1) * kWarpGroupSize;
constexpr int kConsumerRegisters = 160;
constexpr int kProducerRegisters = 32;
static_assert(kAttentionGroups * kConsumerRegisters + kProducerRegisters <=
              (kAttentionGroups + 1) * registers_at_launch(kThreads));

struct alignas(16) Normalizer {
  float pivot;
  Correction correction;  // Of a row less its pivot.
};

struct ForwardStorage {
  alignas(kSwizzleBytes) ForwardStages stages;
  std::byte panels[kAttentionWarps][kPanelBytes];
  Normalizer normalizers[kAttentionMailboxRows];  // They wait here for the inner residual.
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
        rings_(storage.stages, storage.signals),
        options_(params.options),
        panel_(storage.panels[warp]),
        head_(head),
        group_(warp / kWarpsPerGroup),
        first_row_(warp % kWarpsPerGroup * kWarpRows) {}

  FREENORM_DEVICE void run() {
    for (int lap = 0;; lap ^= 1) {
      std::byte* stage = rings_.queries.take(group_ + lap * kAttentionGroups);
      ticket_ = storage_.signals.tickets[group_];
      if (ticket_.rows == 0) {
        break;
      }
      attend(read_rows<Element, kHeadSize>(stage + first_row_ * kLineBytes));
    }
  }

 private:
  FREENORM_DEVICE void attend(const PackedRows& q) {
    Rows tile = unpack<Element>(q);
    if (options_.has_pre_norm) {
      const Normalizer own = measure(tile);
      own_normalizer() = own;
      normalize(tile, own.correction);
    } else {
      release_tile();
    }

    start<Major::K>(tile, pack<Element>(tile), ticket_.key_stage, false);
    with_score_activation(params_.activation, params_.scale, [&](auto activation) {
      finish(tile);  // Only here, so that the product hides the jump.
      tile.for_each(
          [&](float2& pair, int, int) { pair = {activation(pair.x), activation(pair.y)}; });
    });
    const PackedRows weights = pack<Element>(tile);

    // The tensor cores add the inner residual. There were no registers in which it could wait.
    if (options_.inner_residual) {
      tile = unpack<Element>(q);
      if (options_.has_pre_norm) {
        const Normalizer own = own_normalizer();
        subtract_any_pivots(tile, own.pivot);
        normalize(tile, own.correction);
      }
    }
    start<Major::MN>(tile, weights, ticket_.key_stage + 1, options_.inner_residual);
    finish(tile);

    store(tile, options_.has_post_norm ? post_norm_rstd(tile) : 1, q);
  }

  // A row's two lanes write the same bits.
  [[nodiscard]] FREENORM_DEVICE Normalizer& own_normalizer() const {
    return storage_.normalizers[group_ * kTileRows + first_row_ + own_row(fresh_lane_index())];
  }

  FREENORM_DEVICE void release_tile() const {
    hand_to_copy_engine();
    rings_.queries.release(group_);
  }

  // Leaves `rows` without their pivots, and releases the tile while the other heads answer.
  FREENORM_DEVICE Normalizer measure(Rows& rows) {
    const PivotedMoments own = center_and_measure(rows, options_.subtracts_mean);
    exchange_.send(own.moments);
    release_tile();
    const Moments token = receive_moments(exchange_, own.moments, params_.columns);
    const float token_rstd = rstd(token, params_.pre_norm.eps);
    if (results_.saves) {
      record(results_.statistics.pre_mean, token.mean);
      record(results_.statistics.pre_rstd, token_rstd);
    }
    return {own.pivot, {token_rstd, (own.pivot - token.mean) * token_rstd}};
  }

  FREENORM_DEVICE void normalize(Rows& rows, Correction own) const {
    correct_rows(rows, own);
    if (options_.has_pre_affine) {
      for_each_strip(
          rows, [&](Strip& strip, int group) { storage_.norms.apply_pre_affine(strip, group); });
    }
  }

  template <Major kMajor>
  FREENORM_DEVICE void start(Rows& tile, const PackedRows& a, int key_stage, bool accumulate) {
    const BoxDescriptor b(rings_.keys.take(key_stage));
    start_boxes<Element, kHeadBoxes, kMajor>(
        tile, [&](int box) { return a.template part<kBoxEdge>(box); },
        [&](int box) { return b + box * kTileBytes; }, accumulate);
  }

  FREENORM_DEVICE void finish(Rows& tile) const {
    wait_for_multiplies(tile);
    rings_.keys.release(rings_.keys.latest(), ticket_.releases_keys());
  }

  FREENORM_DEVICE float post_norm_rstd(Rows& tile) {
    const Sums own = own_sums(tile, false);
    exchange_.send(own);
    return rstd({params_.columns, 0, exchange_.receive(own).squares}, params_.post_norm.eps);
  }

  FREENORM_DEVICE void store(Rows& tile, float own_rstd, const PackedRows& q) const {
    if (results_.saves || options_.has_post_gain) {
      record(results_.statistics.post_rstd, own_rstd);
      scale_rows(tile, own_rstd);
      own_rstd = 1;
      if (results_.normalized.data != nullptr) {
        store(results_.normalized, [&](int group) { return tile.strip(group); });
      }
      if (options_.has_post_gain) {
        for_each_strip(
            tile, [&](Strip& strip, int group) { storage_.norms.post_gain.scale(strip, group); });
      }
    }
    const PerRow<float> rstd = share_in_quad(own_rstd);
    with_flag(options_.outer_residual, [&](auto adds_q) {
      store(results_.output, [&](int first_group) {
        Strip strip = {};
        if constexpr (adds_q) {
          strip = unpack<Element>(q.strip(first_group));
        }
        strip.for_each([&](float2& pair, int group, int half) {
          const float2 value = tile.pairs[first_group + group][half];
          pair = {fmaf(value.x, rstd.half[half], pair.x), fmaf(value.y, rstd.half[half], pair.y)};
        });
        return strip;
      });
    });
  }

  template <class StripAt>
  FREENORM_DEVICE void store(const Heads& result, StripAt strip_at) const {
    const int entry = params_.schedule.sequences.batch_entry(ticket_.sequence);
    const RowWriter<Element> writer(result, {entry, head_, ticket_.row + first_row_, 0},
                                    ticket_.rows - first_row_, panel_);
#pragma unroll
    for (int box = 0; box < kHeadBoxes; ++box) {
      writer.store(pack_box<Element>(box, strip_at), box);
    }
  }

  FREENORM_DEVICE void record(float* statistic, float own) const {
    const int row = first_row_ + own_row(fresh_lane_index());
    if (statistic != nullptr && head_ == 0 && row < ticket_.rows) {
      statistic[params_.schedule.sequences.token(ticket_.sequence, ticket_.row + row)] = own;
    }
  }

  const AttentionParams& params_;
  const AttentionForwardParams& results_;
  ForwardStorage& storage_;
  HeadExchange exchange_;
  ForwardRings rings_;
  BlockOptions options_;
  Panel<Element> panel_;
  int head_;
  int group_;
  int first_row_;  // Of the warp, in a tile.
  Ticket ticket_;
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
    if (cta.warp == kAttentionWarps) {
      ForwardProducer(params, storage.stages, storage.signals, cta.head()).run(storage.share);
    } else {
      cta.zero_padding(results.output, kThreads - 1 - threadIdx.x, kWarpGroupSize - kWarpSize);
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
