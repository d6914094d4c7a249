// Adds a bias to the product, applies an activation or a gate, and rounds once.
//
// It is for the ping-pong schedule, where the rows can stay in fp32 until they are stored. So,
// unlike PreNorm, it spends no instructions on packing them and unpacking them again.
#pragma once

#include "gemm/epilogue_ops/activated_rows.cuh"
#include "gemm/epilogue_ops/output_writer.cuh"
#include "gemm/epilogue_ops/projection_params.h"
#include "gemm/epilogue_ops/term_pipeline.cuh"
#include "gemm/kernel.cuh"

namespace freenorm::detail {

template <TileShape kTile, class Element>
class Activate : EpilogueDefaults {
  using Tile = Accumulator<kTile.columns>;
  using Values = Accumulator<kPanelColumns>;
  static_assert(kTile.panels() == 2, "With a gate, the second panel has the first one's factors.");

 public:
  using Params = ProjectionParams;

  struct Storage {
    OutputStorage<kTile.consumer_warps()> output;
    typename TermPipeline<kTile>::Storage terms;
  };

  static constexpr bool kMayPairLinears = true;
  using EpilogueDefaults::kNeedsWholeRows, EpilogueDefaults::kSumsLinears;
  using EpilogueDefaults::start, EpilogueDefaults::load, EpilogueDefaults::shares_pipeline,
      EpilogueDefaults::expect, EpilogueDefaults::observe, EpilogueDefaults::conclude;

  FREENORM_DEVICE Activate(const Params& params, Storage& storage, Pipeline&, const TileSchedule&,
                           TileIndex, int warp)
      : params_(params),
        storage_(storage),
        terms_(storage.terms, warp),
        writer_(storage.output, warp) {}

  FREENORM_DEVICE void prepare() const { storage_.terms.prepare(); }

  [[nodiscard]] FREENORM_DEVICE bool needs_helper() const { return true; }
  FREENORM_DEVICE void help(TilePlace place, int) {
    terms_.load_linears(params_.terms, place, params_.activation.is_gated);
  }

  // It adds even offsets of zero, since a plain move would cost as much.
  FREENORM_DEVICE void hold(Tile& tile, const WarpRows& rows) {
    rows_ = rows;
    terms_.use(rows, [&](const auto& terms) {
      if (std::is_same_v<Element, Float16> && params_.has_scales) {
        for_each_strip(tile, [&](Strip& strip, int group) { terms.scale.scale(strip, group); });
      }
      held_ = tile;
      for_each_strip(held_, [&](Strip& strip, int group) { terms.offset.add_to(strip, group); });
    });
  }

  template <class AdvanceMainloop>
  FREENORM_DEVICE void store_held(AdvanceMainloop) const {
    const CUtensorMap& output = params_.outputs[rows_.linear];
    with_activation_or_identity<kDTypeOf<Element>>(
        params_.activation.function, [&](auto function) FREENORM_INLINE_LAMBDA {
          save(rows_.linear, 0, panel(0));
          Values first = activated<Element>(panel(0), function);
          if (params_.activation.is_gated) {
            const Values factors = panel(1);
            first.for_each([&](float2& pair, int group, int half) {
              const float2 factor = factors.pairs[group][half];
              pair = {pair.x * factor.x, pair.y * factor.y};
            });
            store(output, 0, first);
            save(1, 0, factors);
          } else {
            store(output, 0, first);
            save(rows_.linear, 1, panel(1));
            store(output, 1, activated<Element>(panel(1), function));
          }
        });
  }

 private:
  [[nodiscard]] FREENORM_DEVICE Values panel(int index) const {
    return held_.template part<kPanelColumns>(index);
  }

  // Stores an activation's input, if the backward pass needs it.
  FREENORM_DEVICE void save(int linear, int place, Values values) const {
    if (__builtin_expect(params_.activation.stores_preactivations, 0)) {
      store(params_.activation.preactivations[linear], place, values);
    }
  }

  // `place` counts panels from the tile's first column.
  FREENORM_DEVICE void store(const CUtensorMap& map, int place, Values values) const {
    const TileCoord coord{rows_.coord.row, rows_.coord.column + place * kPanelColumns};
    writer_.store_packed<Element>(map, coord, pack<Element>(values));
  }

  const Params& params_;
  Storage& storage_;
  TermPipeline<kTile> terms_;
  OutputWriter writer_;

  Tile held_;
  WarpRows rows_;
};

}  // namespace freenorm::detail
