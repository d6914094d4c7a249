// Adds a bias and a residual to the product, and rounds once: the end of an MLP.
#pragma once

#include "gemm/epilogue_ops/held_panels.cuh"
#include "gemm/epilogue_ops/residual_stream.cuh"
#include "gemm/epilogue_ops/term_pipeline.cuh"
#include "gemm/epilogues/residual_params.h"
#include "gemm/kernel.cuh"

namespace freenorm::detail {

template <TileShape kTile, class Element>
class Residual : EpilogueDefaults {
 public:
  using Params = ResidualParams;

  struct Storage {
    OutputStorage<kTile.consumer_warps()> output;
    typename TermPipeline<kTile>::Storage terms;
    typename ResidualStream<kTile, Element>::Storage stream;
  };

  using EpilogueDefaults::kNeedsWholeRows, EpilogueDefaults::kSumsLinears,
      EpilogueDefaults::kMayPairLinears;
  using EpilogueDefaults::start, EpilogueDefaults::expect, EpilogueDefaults::observe,
      EpilogueDefaults::conclude;

  FREENORM_DEVICE Residual(const Params& params, Storage& storage, Pipeline& pipeline,
                           const TileSchedule&, TileIndex, int warp)
      : params_(params),
        storage_(storage),
        terms_(storage.terms, warp),
        stream_(params.stream, storage.stream, pipeline, warp),
        writer_(storage.output, warp) {}

  FREENORM_DEVICE void prepare() const { storage_.terms.prepare(); }

  [[nodiscard]] FREENORM_DEVICE bool shares_pipeline() const { return true; }
  FREENORM_DEVICE void load(TilePlace place) const { stream_.load({place.row, place.column}); }

  [[nodiscard]] FREENORM_DEVICE bool needs_helper() const { return has_bias(); }
  FREENORM_DEVICE void help(TilePlace place, int) { terms_.load(&params_.terms, place); }

  FREENORM_DEVICE void hold(Accumulator<kTile.columns>& tile, const WarpRows& rows) {
    if (has_bias()) {
      terms_.use(rows, [&](const auto& terms) {
        for_each_strip(tile, [&](Strip& strip, int group) { terms.offset.add_to(strip, group); });
      });
    }
    stream_.apply(tile);
    held_.hold(pack<Element>(tile), rows.coord);
  }

  template <class AdvanceMainloop>
  FREENORM_DEVICE void store_held(AdvanceMainloop advance_mainloop) const {
    held_.template store<Element>(writer_, params_.output, advance_mainloop);
  }

 private:
  [[nodiscard]] FREENORM_DEVICE bool has_bias() const { return params_.terms.offset.size > 0; }

  const Params& params_;
  Storage& storage_;
  TermPipeline<kTile> terms_;
  ResidualStream<kTile, Element> stream_;
  OutputWriter writer_;

  HeldPanels<kTile.columns> held_;
};

}  // namespace freenorm::detail
