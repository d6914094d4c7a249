// Fusion regrouping: the norm's backward pass, in the input-gradient GEMM of the linears after it.
#pragma once

#include "device/async_copy.cuh"
#include "gemm/epilogue_ops/output_writer.cuh"
#include "gemm/epilogue_ops/revisited_rows.cuh"
#include "gemm/epilogues/norm_backward_params.h"
#include "gemm/kernel.cuh"
#include "hopper/column_vector.cuh"
#include "norm/held_gradient.cuh"
#include "norm/row_exchange.cuh"

namespace freenorm::detail {

template <TileShape kTile, class Element>
class NormBackward : EpilogueDefaults {
  using Normalized = RevisitedRows<kTile, Element>;
  static constexpr int kPanels = kTile.columns / Panel<Element>::kColumns;

  struct MailboxAndGain {
    Mailbox<kTile.rows> mailbox;
    ColumnVector<kTile.columns> gain;
  };
  union MailboxOrGain {
    Mailbox<kTile.rows> mailbox;
    ColumnVector<kTile.columns> gain;
  };

 public:
  using Params = NormBackwardParams;

  struct Storage {
    [[no_unique_address]] typename Normalized::Panels normalized;
    OutputStorage<kTile.consumer_warps()> output;
    typename Normalized::Barriers normalized_barriers;
    std::conditional_t<fits_mailbox_and_gain(kTile), MailboxAndGain, MailboxOrGain> small;
  };
  static_assert(offsetof(Storage, output) % kSwizzleBytes == 0);

  static constexpr bool kNeedsWholeRows = true;
  static constexpr bool kSumsLinears = true;
  using EpilogueDefaults::help, EpilogueDefaults::needs_helper, EpilogueDefaults::observe;
  using EpilogueDefaults::kMayPairLinears;

  FREENORM_DEVICE NormBackward(const Params& params, Storage& storage, Pipeline& pipeline,
                               const TileSchedule& schedule, TileIndex first, int warp)
      : params_(params),
        storage_(storage),
        normalized_({params.normalized_slabs, params.normalized_panels}, storage.normalized,
                    storage.normalized_barriers, pipeline, warp),
        writer_(storage.output, warp),
        exchange_(params.exchange, {schedule.column_tiles, first.column, first.row},
                  storage.small.mailbox, warp),
        coord_{first.row * kTile.rows + warp * kWarpRows, first.column * kTile.columns} {}

  FREENORM_DEVICE void prepare() const {
    normalized_.prepare();
    writer_.prepare();
    exchange_.clear(Transport::kCluster);
  }

  FREENORM_DEVICE void start() const {
    normalized_.request(coord_);
    exchange_.clear(Transport::kGlobal);
    if (has_gain() && threadIdx.x < kWarpSize) {
      storage_.small.gain.load(params_.norm.weight, coord_.column, params_.norm.gain_offset);
    }
  }

  [[nodiscard]] FREENORM_DEVICE bool shares_pipeline() const { return true; }

  FREENORM_DEVICE void load(TilePlace place) const { normalized_.load({place.row, place.column}); }

  // Prefetches the rows' rstd into L1, since no register is free to load it early.
  FREENORM_DEVICE void conclude() const {
    if (const int row = coord_.row + lane_index() % kWarpRows; row < params_.rstd.size) {
      prefetch_to_l1(static_cast<const float*>(params_.rstd.data) + row);
    }
  }

  FREENORM_DEVICE void expect(TilePlace next) { next_ = next; }

  FREENORM_DEVICE void hold(Accumulator<kTile.columns>& tile, const WarpRows&) {
    if (has_gain()) {
      for_each_strip(tile,
                     [&](Strip& strip, int group) { storage_.small.gain.scale(strip, group); });
    }
    held_.hold(tile, min(params_.exchange.columns - coord_.column, kTile.columns),
               params_.norm.subtracts_mean, [&](auto use) { normalized_.visit(use); });
    if (params_.corrects_rounding) {
      // These sums are sent or used at once: no register is free to keep them, and the message of
      // the gradient's sums has no room for them.
      const Sums normalized = held_.normalized_sums(tile, params_.norm.subtracts_mean);
      if (exchange_.has_peers()) {
        exchange_.send(normalized);
      } else {
        held_.sums() = corrected({held_.sums(), normalized}, own_rstd());
      }
    }
    if (finishes_in_hold()) {
      held_.complete(held_.sums(), columns(), own_rstd());
      tma_store_fence();  // TMA will next load the following tile's normalized rows.
      request_after(kPanels - 1);
    }
    // The second condition of each `if` always holds. It separates the two halves from each other
    // and from the code above. Otherwise ptxas would unpack the whole tile at once, and spill.
    if (finishes_in_hold() && coord_.column >= 0) {
      held_.template finish<0>(tile);
    }
    if (finishes_in_hold() && params_.exchange.columns > 0) {
      held_.template finish<1>(tile);
    }
  }

  // Runs under the next tile's MMAs, which `advance_mainloop(epilogue_step)` keeps going.
  template <class AdvanceMainloop>
  FREENORM_DEVICE void store_held(AdvanceMainloop advance_mainloop) {
    if (params_.adds_grad_sum) {
      params_.is_fp32 ? prefetch_panels<float>(params_.grad_sum, coord_, kTile.columns)
                      : prefetch_panels<Element>(params_.grad_sum, coord_, kTile.columns);
    }
    // This branches once, and not in each epilogue step, because a jump costs an instruction cache
    // miss.
    if (finishes_in_hold()) {
      params_.adds_grad_sum ? store_finished<true>(advance_mainloop)
                            : store_finished<false>(advance_mainloop);
    } else {
      complete(advance_mainloop);
      if (!params_.is_fp32) {
        params_.adds_grad_sum ? store_panels<Element, true>(advance_mainloop)
                              : store_panels<Element, false>(advance_mainloop);
      } else {
        params_.adds_grad_sum ? store_panels<float, true>(advance_mainloop)
                              : store_panels<float, false>(advance_mainloop);
      }
    }
    coord_.row = next_row();
  }

 private:
  [[nodiscard]] FREENORM_DEVICE bool has_gain() const { return params_.norm.weight.size > 0; }

  [[nodiscard]] FREENORM_DEVICE bool finishes_in_hold() const {
    return !keeps_rows_in_registers(kTile) && params_.finishes_in_hold;
  }

  [[nodiscard]] FREENORM_DEVICE int next_row() const {
    return next_.row + static_cast<unsigned>(coord_.row) % kTile.rows;
  }

  [[nodiscard]] FREENORM_DEVICE float columns() const {
    return static_cast<float>(params_.exchange.columns);
  }

  [[nodiscard]] FREENORM_DEVICE float own_rstd() const {
    const int row = coord_.row + own_row();
    return row < params_.rstd.size ? static_cast<const float*>(params_.rstd.data)[row] : 0;
  }

  [[nodiscard]] FREENORM_DEVICE GradientSums corrected(SegmentSums row, float rstd) const {
    return row.corrected(columns(), rstd, params_.norm.eps);
  }

  template <class AdvanceMainloop>
  FREENORM_DEVICE void complete(AdvanceMainloop advance_mainloop) {
    const bool has_two_rounds = params_.corrects_rounding && exchange_.has_peers();
    SegmentSums row;
    if (has_two_rounds) {
      advance_mainloop(0);
      row.normalized = exchange_.receive(Sums{});
    }
    exchange_.send(held_.sums());
    const float rstd = own_rstd();
    advance_mainloop(has_two_rounds ? 1 : 0);
    row.gradient = exchange_.receive(held_.sums());
    held_.complete(has_two_rounds ? corrected(row, rstd) : row.gradient, columns(), rstd);
  }

  // Stores one panel of `strip_at(first_group)`, once `begin_step` has returned.
  template <class Stored, bool kAddsGradSum, class BeginStep, class StripAt>
  FREENORM_DEVICE void store_panel(int panel, BeginStep begin_step, StripAt strip_at) {
    const int first_group = panel * Panel<Stored>::kGroups;
    const TileCoord coord{coord_.row, coord_.column + first_group * kGroupColumns};
    const auto within_panel = [&](int group) { return strip_at(first_group + group); };
    if constexpr (kAddsGradSum) {
      writer_.store_sum<Stored>(params_.output, coord, within_panel, params_.grad_sum, begin_step);
    } else {
      begin_step();
      writer_.store<Stored>(params_.output, coord, within_panel);
    }
  }

  template <bool kAddsGradSum, class AdvanceMainloop>
  FREENORM_DEVICE void store_finished(AdvanceMainloop advance_mainloop) {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      store_panel<Element, kAddsGradSum>(
          panel, [&] { advance_mainloop(1 + panel); },
          [&](int group) {
            if constexpr (kAddsGradSum) {
              return unpack<Element>(held_.finished(group));
            } else {
              return held_.finished(group);
            }
          });
    }
  }

  template <class Stored, bool kAddsGradSum, class AdvanceMainloop>
  FREENORM_DEVICE void store_panels(AdvanceMainloop advance_mainloop) {
    constexpr int kPerNormalized = sizeof(Stored) / sizeof(Element);
    PackedPanel normalized;
#pragma unroll
    for (int panel = 0; panel < kPanels * kPerNormalized; ++panel) {
      const bool revisits = panel % kPerNormalized == 0;
      const auto begin_step = [&] {
        advance_mainloop(1 + panel);
        if (revisits) {
          normalized = normalized_.revisit(panel / kPerNormalized);
        }
      };
      store_panel<Stored, kAddsGradSum>(panel, begin_step, [&](int group) {
        return held_.input_gradient(normalized.strip(group % normalized.kGroups), group);
      });
      if (revisits) {  // The store's fence has covered the warp's reads.
        request_after(panel / kPerNormalized);
      }
    }
  }

  FREENORM_DEVICE void request_after(int panel) const {
    if (panel + 1 < kPanels) {
      normalized_.request({coord_.row, coord_.column + (panel + 1) * Panel<Element>::kColumns});
    } else if (next_.exists()) {
      normalized_.request({next_row(), coord_.column});
    }
  }

  const Params& params_;
  Storage& storage_;
  Normalized normalized_;
  OutputWriter writer_;
  RowExchange<kTile.rows, kTile.columns> exchange_;
  TileCoord coord_;  // Where the warp's rows lie in the first tile that it has not stored.
  TilePlace next_;   // The tile after the held one.

  HeldGradient<kTile.columns, Element> held_;
};

}  // namespace freenorm::detail
