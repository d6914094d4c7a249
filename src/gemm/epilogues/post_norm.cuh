// Multi-CTA Norm: normalizes each output row across the CTAs that share it.
#pragma once

#include "gemm/epilogue_ops/output_writer.cuh"
#include "gemm/epilogue_ops/residual_stream.cuh"
#include "gemm/epilogue_ops/row_statistics.cuh"
#include "gemm/epilogues/post_norm_params.h"
#include "gemm/kernel.cuh"
#include "hopper/column_vector.cuh"
#include "norm/fragment_norm.cuh"
#include "norm/row_exchange.cuh"

namespace freenorm::detail {

template <TileShape kTile, class Element>
class PostNorm : EpilogueDefaults {
  static constexpr int kPanels = kTile.columns / Panel<Element>::kColumns;

 public:
  using Params = PostNormParams;

  struct Storage {
    OutputStorage<kTile.consumer_warps()> output;
    typename ResidualStream<kTile, Element>::Storage stream;
    Mailbox<kTile.rows> mailbox;
    ColumnVector<kTile.columns> bias;
    ColumnVector<kTile.columns> gain;
    ColumnVector<kTile.columns> norm_bias;
  };

  static constexpr bool kNeedsWholeRows = true;
  using EpilogueDefaults::expect, EpilogueDefaults::observe, EpilogueDefaults::conclude;
  using EpilogueDefaults::kSumsLinears, EpilogueDefaults::kMayPairLinears;

  FREENORM_DEVICE PostNorm(const Params& params, Storage& storage, Pipeline& pipeline,
                           const TileSchedule& schedule, TileIndex first, int warp)
      : params_(params),
        storage_(storage),
        stream_(params.stream, storage.stream, pipeline, warp),
        sums_(storage.stream, pipeline),
        writer_(storage.output, warp),
        exchange_(params.exchange, {schedule.column_tiles, first.column, first.row},
                  storage.mailbox, warp),
        column_(first.column * kTile.columns) {}

  FREENORM_DEVICE void prepare() const {
    storage_.stream.prepare();
    writer_.prepare();
    exchange_.clear(Transport::kCluster);
  }

  [[nodiscard]] FREENORM_DEVICE bool shares_pipeline() const { return stream_.active(); }

  FREENORM_DEVICE void load(TilePlace place) const { stream_.load({place.row, column_}); }

  [[nodiscard]] FREENORM_DEVICE bool needs_helper() const { return params_.stream.stores_sum; }

  FREENORM_DEVICE void help(TilePlace place, int k_blocks) {
    sums_.skip_operands(k_blocks);
    sums_.follow(params_.stream, {place.row, column_});
  }

  FREENORM_DEVICE void start() const {
    exchange_.clear(Transport::kGlobal);
#pragma unroll 1
    for (int i = threadIdx.x; i < kTile.columns; i += kTile.consumer_threads()) {
      const NormParams& norm = params_.norm;
      storage_.bias.set(i, element_or(params_.bias, column_ + i, 0.0F));
      storage_.gain.set(i, norm.gain_offset + element_or(norm.weight, column_ + i, 0.0F));
      storage_.norm_bias.set(i, element_or(norm.bias, column_ + i, 0.0F));
    }
  }

  FREENORM_DEVICE void hold(Accumulator<kTile.columns>& tile, const WarpRows& rows) {
    held_row_ = rows.coord.row;
    // The tests are nested, so that a call with no bias and no stream makes one jump and not two.
    if ((params_.bias.size > 0) | stream_.active()) {
      if (params_.bias.size > 0) {
        for_each_strip(tile, [&](Strip& strip, int group) { storage_.bias.add_to(strip, group); });
      }
      stream_.apply(tile);
    }
    held_.hold(tile, min(params_.exchange.columns - column_, kTile.columns),
               params_.norm.subtracts_mean);
  }

  // Runs under the next tile's MMAs, which `advance_mainloop(epilogue_step)` keeps going.
  template <class AdvanceMainloop>
  FREENORM_DEVICE void store_held(AdvanceMainloop advance_mainloop) {
    exchange_.send(held_.moments());
    advance_mainloop(0);
    if (params_.finish == Finish::kWithAddend) {
      prefetch_panels<Element>(params_.addend, {held_row_, column_}, kTile.columns);
    }
    const Moments row = exchange_.receive(held_.moments());
    held_.complete(row, params_.norm.eps);
    store_statistics(params_.statistics, {held_row_, column_}, row, params_.norm.eps);
    // This branches once, and not in each epilogue step, because a jump costs an instruction cache
    // miss.
    if (params_.finish == Finish::kPlain) {
      store_panels<Finish::kPlain>(advance_mainloop);
    } else if (params_.finish == Finish::kGain) {
      store_panels<Finish::kGain>(advance_mainloop);
    } else if (params_.finish == Finish::kGainAndBias) {
      store_panels<Finish::kGainAndBias>(advance_mainloop);
    } else {
      store_panels<Finish::kWithAddend>(advance_mainloop);
    }
    if (params_.stores_normalized) {
      store_normalized(advance_mainloop);
    }
  }

 private:
  template <Finish kFinish, class AdvanceMainloop>
  FREENORM_DEVICE void store_panels(AdvanceMainloop advance_mainloop) {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      const int first_group = panel * Panel<Element>::kGroups;
      const TileCoord coord{held_row_, column_ + first_group * kGroupColumns};
      const auto strip_at = [&](int group) { return finished<kFinish>(first_group + group); };
      advance_mainloop(1 + panel);
      if constexpr (kFinish == Finish::kWithAddend) {
        writer_.store_sum<Element>(params_.output, coord, strip_at, params_.addend, [] {});
      } else {
        writer_.store<Element>(params_.output, coord, strip_at);
      }
    }
  }

  template <class AdvanceMainloop>
  FREENORM_DEVICE void store_normalized(AdvanceMainloop advance_mainloop) {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      const int first_group = panel * Panel<Element>::kGroups;
      advance_mainloop(1 + kPanels + panel);
      writer_.store<Element>(params_.normalized, {held_row_, column_ + first_group * kGroupColumns},
                             [&](int group) { return held_.normalized(first_group + group); });
    }
  }

  template <Finish kFinish>
  [[nodiscard]] FREENORM_DEVICE Strip finished(int group) const {
    Strip strip = held_.normalized(group);
    if constexpr (kFinish >= Finish::kGain) {
      storage_.gain.scale(strip, group);
    }
    if constexpr (kFinish >= Finish::kGainAndBias) {
      storage_.norm_bias.add_to(strip, group);
    }
    return strip;
  }

  const Params& params_;
  Storage& storage_;
  ResidualStream<kTile, Element> stream_;
  SumStorer<kTile, Element> sums_;
  OutputWriter writer_;
  RowExchange<kTile.rows, kTile.columns> exchange_;
  int column_;

  HeldTile<kTile.columns> held_;
  int held_row_;
};

}  // namespace freenorm::detail
