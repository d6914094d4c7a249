// The end of a transformer's block: the branch, the residual, and any norm of their sum.
//
// As a rule the sum is held, and normalized under the next tile's MMAs, as in PostNorm. A norm
// whose result must stay in fp32 is applied to the accumulator instead, so the tensor cores wait
// for its exchange. That is so for the branch's norm, and for an fp32 output.
#pragma once

#include "gemm/epilogue_ops/dropout_mask.cuh"
#include "gemm/epilogue_ops/output_writer.cuh"
#include "gemm/epilogue_ops/residual_stream.cuh"
#include "gemm/epilogue_ops/row_statistics.cuh"
#include "gemm/epilogue_ops/sample_columns.cuh"
#include "gemm/epilogues/block_params.h"
#include "gemm/kernel.cuh"
#include "norm/fragment_norm.cuh"
#include "norm/row_exchange.cuh"

namespace freenorm::detail {

template <TileShape kTile, class Element>
class Block : EpilogueDefaults {
  using Tile = Accumulator<kTile.columns>;
  using Slabs = ResidualStream<kTile, Element>;
  using Scale = SampleColumns<kTile, 1>;
  using Affine = SampleColumns<kTile, 2>;  // The gain, then the bias.

  struct BranchAffine {
    ColumnVector<kTile.columns> gain;
    ColumnVector<kTile.columns> bias;
  };
  struct MailboxAndAffine {
    Mailbox<kTile.rows> mailbox;
    BranchAffine branch;
  };
  // With this, the planner gives a call that has a branch norm no exchange within a cluster.
  union MailboxOrAffine {
    Mailbox<kTile.rows> mailbox;
    BranchAffine branch;
  };

 public:
  using Params = BlockParams;

  struct Storage {
    OutputStorage<kTile.consumer_warps()> output;
    ColumnVector<kTile.columns> bias;
    std::conditional_t<fits_mailbox_and_branch_norm(kTile), MailboxAndAffine, MailboxOrAffine>
        small;
    typename DropoutMask<kTile>::Storage mask;
    typename Scale::Storage scale;
    typename Affine::Storage affine;
    StreamBarriers<kTile> streams;
  };

  static constexpr bool kNeedsWholeRows = true;
  using EpilogueDefaults::expect, EpilogueDefaults::observe, EpilogueDefaults::conclude;
  using EpilogueDefaults::kSumsLinears, EpilogueDefaults::kMayPairLinears;

  FREENORM_DEVICE Block(const Params& params, Storage& storage, Pipeline& pipeline,
                        const TileSchedule& schedule, TileIndex first, int warp)
      : params_(params),
        storage_(storage),
        pipeline_(pipeline),
        warp_(warp),
        mask_(storage.mask, warp),
        scale_(storage.scale, warp),
        affine_(storage.affine, warp),
        sums_(storage.streams, pipeline),
        writer_(storage.output, warp),
        exchange_(params.exchange, {schedule.column_tiles, first.column, first.row},
                  storage.small.mailbox, warp),
        column_(first.column * kTile.columns) {}

  FREENORM_DEVICE void prepare() const {
    mask_.prepare();
    scale_.prepare();
    affine_.prepare();
    storage_.streams.prepare();
    exchange_.clear(Transport::kCluster);
  }

  FREENORM_DEVICE void start() const {
    exchange_.clear(Transport::kGlobal);
    const NormParams& norm = params_.branch.norm;
    if (warp_ == 0) {
      storage_.bias.load(params_.bias, column_);
    } else if (warp_ == 1 && params_.branch.has_norm) {
      // Past the row's end the gain is zero, which leaves zeros there for the next norm.
      storage_.small.branch.gain.load(norm.weight, column_, norm.gain_offset,
                                      params_.exchange.columns);
    } else if (warp_ == 2 && params_.branch.has_norm) {
      storage_.small.branch.bias.load(norm.bias, column_);
    }
  }

  [[nodiscard]] FREENORM_DEVICE bool shares_pipeline() const {
    return stream(Params::kBranchRows).active() | stream(Params::kSum).active() |
           normalizes_in_hold();
  }

  FREENORM_DEVICE void load(TilePlace place) const {
#pragma unroll 1
    for (int index = 0; index < Params::kStreams; ++index) {
      stream(index).load({place.row, column_});
    }
  }

  [[nodiscard]] FREENORM_DEVICE bool needs_helper() const { return true; }

  // The affine's stage is released during this tile's mainloop, which needs the stages of the
  // previous tile's sums. So those sums must have been stored first, as they are in this order.
  FREENORM_DEVICE void help(TilePlace place, int k_blocks) {
    const TileCoord tile{place.row, column_};
    if (params_.branch.dropout.is_present()) {
      mask_.load(params_.dropout_bits, tile);
    }
    if (has_scale()) {
      scale_.load(params_.samples, tile,
                  [&](int) { return typename Scale::Source{params_.branch.scale, 0}; });
    }
    if (params_.has_norm) {
      const SampleAffineParams& affine = params_.affine;
      affine_.load(params_.samples, tile, [&](int index) {
        return typename Affine::Source{index == 0 ? affine.weight : affine.bias,
                                       index == 0 ? affine.gain_offset : 0};
      });
    }
    sums_.skip_operands(k_blocks);
#pragma unroll 1
    for (const ResidualStreamParams& each : params_.streams) {
      sums_.follow(each, tile);
    }
  }

  FREENORM_DEVICE void hold(Tile& tile, const WarpRows& rows) {
    held_row_ = rows.coord.row;
    if (params_.bias.size > 0) {
      for_each_strip(tile, [&](Strip& strip, int group) { storage_.bias.add_to(strip, group); });
    }
    apply_branch(tile);
    stream(Params::kSum).apply(tile);
    if (normalizes_in_hold()) {
      normalize(tile, params_.subtracts_mean, params_.eps, params_.statistics);
      affine_.wait();
      const auto affine = affine_of_lane();
      stream(Params::kFp32Output).template store_finished<float>(tile, affine);
    }
    if (has_steps()) {
      // Rows that are normalized already may have small values past their end. Those are measured
      // too, which only affects the scale at which the rows are packed.
      held_.hold(tile, columns(), params_.subtracts_mean && !normalizes_in_hold());
    } else {
      held_ = {};  // Otherwise the previous values would keep their registers throughout.
    }
  }

  // Runs under the next tile's MMAs, which `advance_mainloop(epilogue_step)` keeps going.
  template <class AdvanceMainloop>
  FREENORM_DEVICE void store_held(AdvanceMainloop advance_mainloop) {
    if (has_steps()) {
      complete(advance_mainloop);
      int epilogue_step = 1;
      const auto begin_step = [&] { advance_mainloop(epilogue_step++); };
      if (params_.stores_output) {
        store_panels(params_.output, begin_step, [&] { return affine_of_lane(); });
      }
      affine_.release();
      if (params_.stores_normalized) {
        store_panels(params_.normalized, begin_step, [] { return as_it_is; });
      }
    } else if (params_.has_norm) {
      affine_.release();
    }
  }

 private:
  [[nodiscard]] FREENORM_DEVICE Slabs stream(int index) const {
    return {params_.streams[index], storage_.streams, pipeline_, warp_};
  }

  [[nodiscard]] FREENORM_DEVICE bool has_scale() const { return params_.branch.scale.is_present(); }
  [[nodiscard]] FREENORM_DEVICE bool normalizes_in_hold() const {
    return stream(Params::kFp32Output).active();
  }
  [[nodiscard]] FREENORM_DEVICE bool has_steps() const {
    return params_.stores_output | params_.stores_normalized;
  }
  [[nodiscard]] FREENORM_DEVICE int columns() const {
    return min(params_.exchange.columns - column_, kTile.columns);
  }

  static FREENORM_DEVICE Strip as_it_is(Strip strip, int) { return strip; }

  // Returns a function from a normalized strip and its first group to the output.
  FREENORM_DEVICE auto affine_of_lane() const {
    return [gain = affine_.vector(0), bias = affine_.vector(1)](Strip strip, int group) {
      gain.apply(strip, group, [](float value, float factor) { return value * factor; });
      bias.apply(strip, group, [](float value, float term) { return value + term; });
      return strip;
    };
  }

  FREENORM_DEVICE void apply_branch(Tile& tile) {
    const BranchParams& branch = params_.branch;
    if (branch.has_norm) {
      normalize(tile, branch.norm.subtracts_mean, branch.norm.eps, params_.branch_statistics);
    }
    if (const Slabs rows = stream(Params::kBranchRows); rows.active()) {
      rows.template store_finished<Element>(tile, as_it_is);
    }
    if (branch.has_norm) {
      for_each_strip(tile, [&](Strip& strip, int group) {
        storage_.small.branch.gain.scale(strip, group);
        storage_.small.branch.bias.add_to(strip, group);
      });
    }
    if (branch.dropout.is_present()) {
      mask_.apply(tile, branch.dropout.kept_factor);
    }
    if (has_scale()) {
      scale_.wait();
      const auto scale = scale_.vector(0);
      for_each_strip(tile, [&](Strip& strip, int group) {
        scale.apply(strip, group, [](float value, float factor) { return value * factor; });
      });
      scale_.release();
    }
  }

  // Normalizes the accumulator, with no affine.
  FREENORM_DEVICE void normalize(Tile& tile, bool subtracts_mean, float eps,
                                 const RowStatisticsParams& statistics) {
    HeldTile<kTile.columns> measured;  // Nothing reads its packed values.
    measured.hold(tile, columns(), subtracts_mean);
    exchange_.send(measured.moments());
    const Moments row = exchange_.receive(measured.moments());
    measured.complete(row, eps);
    store_statistics(statistics, {held_row_, column_}, row, eps);
    measured.normalize(tile);
  }

  template <class AdvanceMainloop>
  FREENORM_DEVICE void complete(AdvanceMainloop advance_mainloop) {
    if (normalizes_in_hold()) {
      constexpr Moments kOfNormalizedRow{.count = 1, .mean = 0, .m2 = 1};
      held_.complete(kOfNormalizedRow, 0);
      return;
    }
    exchange_.send(held_.moments());
    advance_mainloop(0);
    const Moments row = exchange_.receive(held_.moments());
    held_.complete(row, params_.eps);
    store_statistics(params_.statistics, {held_row_, column_}, row, params_.eps);
    affine_.wait();
  }

  // `make_finish` is called in each step, so that what it returns keeps no register between them.
  template <class BeginStep, class MakeFinish>
  FREENORM_DEVICE void store_panels(const CUtensorMap& map, BeginStep begin_step,
                                    MakeFinish make_finish) const {
#pragma unroll
    for (int first = 0; first < Tile::kGroups; first += Panel<Element>::kGroups) {
      begin_step();
      const auto finish = make_finish();
      writer_.store<Element>(map, {held_row_, column_ + first * kGroupColumns}, [&](int group) {
        return finish(held_.normalized(first + group), first + group);
      });
    }
  }

  const Params& params_;
  Storage& storage_;
  Pipeline& pipeline_;
  int warp_;
  DropoutMask<kTile> mask_;
  Scale scale_;
  Affine affine_;
  SumStorer<kTile, Element> sums_;
  OutputWriter writer_;
  RowExchange<kTile.rows, kTile.columns> exchange_;
  int column_;

  HeldTile<kTile.columns> held_;
  int held_row_;
};

}  // namespace freenorm::detail
