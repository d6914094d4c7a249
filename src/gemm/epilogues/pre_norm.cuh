// Lazy Pre-Norm: multiplies x as it is, measures its rows meanwhile, and normalizes the product.
//
// A CTA that has several tiles in a row measures only during the first. Where LayerNorm's mean
// cancels so much of the product that fp32 falls short, the warp multiplies those rows again.
#pragma once

#include "gemm/epilogue_ops/activated_output.cuh"
#include "gemm/epilogue_ops/centred_product.cuh"
#include "gemm/epilogue_ops/term_pipeline.cuh"
#include "gemm/epilogues/pre_norm_params.h"
#include "gemm/kernel.cuh"
#include "norm/box_moments.cuh"
#include "norm/cancellation.cuh"

namespace freenorm::detail {

template <TileShape kTile, class Element>
class PreNorm : EpilogueDefaults {
  using Terms = typename TermPipeline<kTile>::Terms;
  using Tile = Accumulator<kTile.columns>;
  using Packed = PackedFragment<kTile.columns>;

 public:
  using Params = PreNormParams;

  struct Storage {
    OutputStorage<kTile.consumer_warps()> output;
    typename TermPipeline<kTile>::Storage terms;
  };

  static constexpr bool kMayPairLinears = can_gate(kTile);
  using EpilogueDefaults::kNeedsWholeRows, EpilogueDefaults::kSumsLinears;
  using EpilogueDefaults::start, EpilogueDefaults::load, EpilogueDefaults::shares_pipeline;

  FREENORM_DEVICE PreNorm(const Params& params, Storage& storage, Pipeline&, const TileSchedule&,
                          TileIndex, int warp)
      : params_(params),
        storage_(storage),
        terms_(storage.terms, warp),
        writer_(storage.output, warp),
        moments_(warp, params.subtracts_mean) {}

  FREENORM_DEVICE void prepare() const { storage_.terms.prepare(); }
  [[nodiscard]] FREENORM_DEVICE bool needs_helper() const { return has_terms(); }

  FREENORM_DEVICE void help(TilePlace place, int) {
    terms_.load_linears(params_.terms, place, is_gated());
  }

  FREENORM_DEVICE void expect(TilePlace next) { tile_ = next; }

  template <class Multiply>
  FREENORM_DEVICE void observe(const std::byte* x, int k_block, Multiply multiply) {
    static_assert(BoxMoments<Element>::kLoads == kMmasPerKBlock);
    if (params_.normalizes && tile_.has_new_rows()) {
      multiply(
          [&](auto issue) { moments_.add(x, params_.k - k_block * kBlockK, k_block == 0, issue); });
    } else {
      multiply(BackToBack{});
    }
  }

  FREENORM_DEVICE void conclude() {
    const Moments row = moments_.moments(params_.k);
    const float own_rstd = rstd(row, params_.eps) * (params_.subtracts_mean ? varies(row) : 1);
    rstd_ = share_in_quad(params_.normalizes ? own_rstd : 1);
    mean_ = share_in_quad(row.mean * varies(row));
  }

  FREENORM_DEVICE void hold(Tile& tile, const WarpRows& rows) {
    Packed values;
    if (has_terms()) {
      terms_.use(rows, [&](const Terms& terms) {
        values = finished(terms, tile, rows.coord, rows.linear);
      });
    } else {
      values = scaled(tile, rstd_);
    }
    held_.hold(values, rows.coord);
    held_linear_ = rows.linear;
  }

  template <class AdvanceMainloop>
  FREENORM_DEVICE void store_held(AdvanceMainloop advance_mainloop) {
    const CUtensorMap& output = params_.outputs[held_linear_];
    if (__builtin_expect(params_.activation.is_active != 0, 0)) {
      store_activated<Element>(held_, writer_, params_.activation, output, held_linear_,
                               advance_mainloop);
    } else {
      held_.template store<Element>(writer_, output, advance_mainloop);
    }
  }

 private:
  [[nodiscard]] FREENORM_DEVICE bool has_terms() const {
    return params_.subtracts_mean | params_.has_scales | params_.has_offsets;
  }

  [[nodiscard]] FREENORM_DEVICE bool is_gated() const {
    return kMayPairLinears && params_.activation.is_gated;
  }

  FREENORM_DEVICE Packed finished(const Terms& terms, Tile& tile, TileCoord coord, int linear) {
    if (params_.subtracts_mean) {
      const Cancellation cancellation = subtract_means(terms.sum, tile);
      if (__builtin_expect(cancellation.is_suspect(), 0)) {
        Packed values = with_terms(tile, rstd_, terms.scale, terms.offset);
        const PerRow<bool> is_lost = cancellation.lost_rows();
        if (__any_sync(kWholeWarp, is_lost.half[0] | is_lost.half[1])) {
          multiply_again(terms, coord, linear, is_lost, values);
          tile = {};
        }
        return values;
      }
    }
    return with_terms(tile, rstd_, terms.scale, terms.offset);
  }

  // Subtracts `mean * sum` from the product, and samples how much that cancels. The first columns
  // of each weight stand for the rest.
  FREENORM_DEVICE Cancellation subtract_means(const ColumnVector<kTile.columns>& sums,
                                              Tile& tile) const {
    constexpr int kWeightGroups = Tile::kGroups / (kMayPairLinears ? 2 : 1);
    Cancellation cancellation(params_.cancellation_limit, mean_, rstd_);
    for_each_strip(tile, [&](Strip& strip, int group) {
      const auto entry = sums.read(group);
      entry.apply(strip, [&](float product, float sum, int half) {
        return fmaf(-mean_.half[half], sum, product);
      });
      if (group % kWeightGroups == 0) {
        cancellation.add({entry.values.x, entry.values.y}, {strip.pairs[0][0], strip.pairs[0][1]});
      }
    });
    return cancellation;
  }

  // Recomputes the lost rows from normalized x. Every other row keeps its bits, and so does not
  // depend on its neighbours.
  FREENORM_DEVICE void multiply_again(const Terms& terms, TileCoord coord, int linear,
                                      PerRow<bool> is_lost, Packed& values) const {
    // With more than two consumer warpgroups, there are registers for only half a panel.
    constexpr int kWidth = kTile.consumer_warpgroups() > 2 ? kPanelColumns / 2 : kPanelColumns;
    constexpr int kParts = kTile.columns / kWidth;
    const CentredProduct<Element, kWidth> multiply(
        params_.x, {{{mean_.half[0], rstd_.half[0]}, {mean_.half[1], rstd_.half[1]}}});
#pragma unroll 1
    for (int index = 0; index < kParts; ++index) {
      const bool is_factor = is_gated() && index >= kParts / 2;
      const int column = coord.column + (is_factor ? index - kParts / 2 : index) * kWidth;
      auto product = multiply(params_.weights[is_factor ? 1 : linear], {coord.row, column});
      const auto again = with_terms(product, {1, 1}, terms.scale.template part<kWidth>(index),
                                    terms.offset.template part<kWidth>(index));
      values.for_each([&](std::uint32_t& pair, int group, int half) {
        if (is_lost.half[half] && group / again.kGroups == index) {
          pair = again.pairs[group % again.kGroups][half];
        }
      });
    }
  }

  template <int kColumns>
  FREENORM_DEVICE PackedFragment<kColumns> with_terms(Accumulator<kColumns>& product,
                                                      PerRow<float> rstd,
                                                      const ColumnVector<kColumns>& scales,
                                                      const ColumnVector<kColumns>& offsets) const {
    if (std::is_same_v<Element, Float16> && params_.has_scales) {
      for_each_strip(product, [&](Strip& strip, int group) { scales.scale(strip, group); });
    }
    if (!params_.has_offsets) {
      return scaled(product, rstd);
    }
    for_each_strip(product, [&](Strip& strip, int group) {
      offsets.apply(strip, group, [&](float value, float offset, int half) {
        return fmaf(value, rstd.half[half], offset);
      });
    });
    return pack<Element>(product);
  }

  template <int kColumns>
  static FREENORM_DEVICE PackedFragment<kColumns> scaled(Accumulator<kColumns>& product,
                                                         PerRow<float> rstd) {
    PackedFragment<kColumns> values;
    product.for_each([&](float2 pair, int group, int half) {
      const float factor = rstd.half[half];
      values.pairs[group][half] = pack<Element>(float2{pair.x * factor, pair.y * factor});
    });
    return values;
  }

  const Params& params_;
  Storage& storage_;
  TermPipeline<kTile> terms_;
  OutputWriter writer_;
  BoxMoments<Element> moments_;
  TilePlace tile_{0, 0, 0, TilePlace::kHasNewRows};  // The tile that is being multiplied.

  PerRow<float> rstd_;
  PerRow<float> mean_;
  HeldPanels<kTile.columns> held_;  // The values before the activation.
  int held_linear_;
};

}  // namespace freenorm::detail
