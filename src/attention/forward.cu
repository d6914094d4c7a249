// FlashNormAttention's forward pass for short keys: K and V stay in shared memory as q goes by.
//
// A CTA has one head. Three identical warpgroups each take a tile from start to finish, so that two
// compute while the third waits for the tensor cores or for the other heads.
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
  WarpScalings scalings[kAttentionWarps];
  ForwardExchange::Box mailbox;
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
  static_assert(kMaxKeys == kHeadSize, "Scores and outputs have the same shape.");

 public:
  FREENORM_DEVICE ForwardConsumer(const AttentionParams& params,
                                  const AttentionForwardParams& results, ForwardStorage& storage,
                                  const ForwardExchange& exchange, int head, int warp)
      : params_(params),
        results_(results),
        storage_(storage),
        next_(params, storage.stages, storage.signals, storage.scalings[warp], exchange, warp),
        options_(params.options),
        head_(head),
        warp_(warp) {}

  FREENORM_DEVICE void run() {
    next_.exchange(next_.measure(next_.sum()), 0);
    QueryTile tile = next_.read();
    hand_to_copy_engine();
    while (tile.ticket.rows > 0) {
      next_.advance();
      ticket_ = tile.ticket;
      const PackedRows output = attend(tile);
      // In this order, the reads need not queue behind the stores. Nor does `advance` need a fence:
      // even a warp with no rows to store waits here for reads that come after these.
      tile = next_.read();
      writer(results_.output).store(output);
      has_new_keys_ = ticket_.releases_keys();
    }
  }

 private:
  [[nodiscard]] FREENORM_DEVICE int first_row() const { return warp_ % kWarpsPerGroup * kWarpRows; }
  [[nodiscard]] FREENORM_DEVICE Panel<Element> panel() const {
    return Panel<Element>(storage_.panels[warp_]);
  }

  FREENORM_DEVICE PackedRows attend(const QueryTile& tile) {
    const PackedRows n = pre_norm(tile);
    // There are registers for only half of q to wait in.
    panel().write_all(tile.q.part<kBoxEdge>(1));
    Rows scores;
    start<Major::K>(scores, n, ticket_.key_turn, false);
    const PerRow<Sums> next_sums = next_.sum();
    with_score_activation(params_.activation, params_.scale, [&](auto activation) {
      finish(scores, ticket_.key_turn);  // Only here, so that the product hides the jump.
      scores.for_each(
          [&](float2& pair, int, int) { pair = {activation(pair.x), activation(pair.y)}; });
    });
    const PackedRows weights = pack<Element>(scores);

    Rows rows = unpack<Element>(n);  // The tensor cores add the inner residual, or ignore it.
    start<Major::MN>(rows, weights, ticket_.key_turn + 1, options_.inner_residual);
    // The last head records these, and the first the post-norm's.
    if (results_.saves_statistics && head_ == params_.heads - 1) {
      const RowScaling own = next_.latest_scalings().own();
      record(results_.statistics.pre_mean, own.mean);
      record(results_.statistics.pre_rstd, own.rstd);
    }
    const Moments next_moments = next_.measure(next_sums);
    finish(rows, ticket_.key_turn + 1);
    const PackedFragment<kBoxEdge> q[] = {tile.q.part<kBoxEdge>(0), panel().read_all()};

    if (options_.has_pre_norm || options_.has_post_norm) {
      const PerRow<float> rstd = next_.exchange(next_moments, own_sums(rows, false).squares);
      if (options_.has_post_norm) {
        scale_rows(rows, rstd);
        if (results_.saves_statistics && head_ == 0) {
          record(results_.statistics.post_rstd, rstd.own());
        }
      }
    }
    PackedRows output = save_and_apply_gain(rows);
    if (options_.outer_residual) {
      output.for_each([&](std::uint32_t& pair, int group, int half) {
        pair = add_packed<Element>(pair, q[group / q->kGroups].pairs[group % q->kGroups][half]);
      });
    }
    return output;
  }

  [[nodiscard]] FREENORM_DEVICE PackedRows pre_norm(const QueryTile& tile) const {
    if (!options_.has_pre_norm) {
      __syncwarp();  // Or both branches would pay for the copy.
      return tile.q;
    }
    Rows rows = unpack<Element>(tile.q);
    with_normalizer(tile.scalings, [&](auto normalize) { normalize(rows); });
    if (options_.has_pre_affine) {
      for_each_strip(
          rows, [&](Strip& strip, int group) { storage_.norms.apply_pre_affine(strip, group); });
    }
    return pack<Element>(rows);
  }

  FREENORM_DEVICE PackedRows save_and_apply_gain(Rows& normalized) const {
    const auto save = [&](const auto& rows) {
      if (results_.normalized.data != nullptr) {
        writer(results_.normalized).store(rows);
      }
    };
    if (options_.has_post_gain) {
      save(normalized);
      for_each_strip(normalized, [&](Strip& strip, int group) {
        storage_.norms.post_gain.scale(strip, group);
      });
    }
    const PackedRows packed = pack<Element>(normalized);
    if (!options_.has_post_gain) {
      save(packed);
    }
    return packed;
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

  [[nodiscard]] FREENORM_DEVICE RowWriter<Element> writer(const Heads& result) const {
    const int entry = params_.schedule.sequences.batch_entry(ticket_.sequence);
    return {
        result, {entry, head_, ticket_.row + first_row(), 0}, ticket_.rows - first_row(), panel()};
  }

  FREENORM_DEVICE void record(float* statistic, float own) const {
    const int row = first_row() + own_row(fresh_lane_index());
    if (statistic != nullptr && row < ticket_.rows) {
      statistic[params_.schedule.sequences.token(ticket_.sequence, ticket_.row + row)] = own;
    }
  }

  const AttentionParams& params_;
  const AttentionForwardParams& results_;
  ForwardStorage& storage_;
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
  const TeamCta<ForwardExchange> cta(params, storage.mailbox);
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
