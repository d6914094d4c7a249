// Adds a bias to the product, and gives each query head and key head a norm and RoPE.
//
// A tile is whole heads, so a warp needs nothing from any other. Hold normalizes in fp32, and
// packs. That frees the registers into which the angles are loaded ahead. The steps then save the
// packed heads for the backward pass, apply the affine and the rotation, and store the result.
#pragma once

#include "gemm/epilogue_ops/head_statistics.cuh"
#include "gemm/epilogue_ops/held_panels.cuh"
#include "gemm/epilogue_ops/rotation.cuh"
#include "gemm/epilogue_ops/term_pipeline.cuh"
#include "gemm/epilogues/transform_heads_params.h"
#include "gemm/kernel.cuh"
#include "hopper/elect.cuh"

namespace freenorm::detail {

template <TileShape kTile, class Element>
class TransformHeads : EpilogueDefaults {
  static constexpr int kUnits = kTile.columns / kUnitColumns;
  // The units whose angles are loaded together. A load takes over a thousand cycles. Under
  // ping-pong, nothing hides that, so there is one batch. Otherwise a K-block lies between a step's
  // loads and their use, and there are registers for only one unit.
  static constexpr int kStepUnits = kTile.is_ping_pong ? kUnits : 1;
  static_assert(kTile.columns <= kTile.consumer_threads(), "A thread loads a column's affine.");

  using Packed = PackedFragment<kTile.columns>;

 public:
  using Params = TransformHeadsParams;

  // It is in the order of the swapped columns.
  struct Affine {
    ColumnVector<kTile.columns> gain;
    ColumnVector<kTile.columns> bias;
  };

  struct Storage {
    OutputStorage<kTile.consumer_warps()> output;
    typename TermPipeline<kTile>::Storage terms;
    Affine affines[kTransformedKinds];
  };

  using EpilogueDefaults::kNeedsWholeRows, EpilogueDefaults::kSumsLinears,
      EpilogueDefaults::kMayPairLinears;
  using EpilogueDefaults::load, EpilogueDefaults::shares_pipeline, EpilogueDefaults::expect,
      EpilogueDefaults::observe, EpilogueDefaults::conclude;

  FREENORM_DEVICE TransformHeads(const Params& params, Storage& storage, Pipeline&,
                                 const TileSchedule&, TileIndex, int warp)
      : params_(params),
        storage_(storage),
        terms_(storage.terms, warp),
        writer_(storage.output, warp) {}

  FREENORM_DEVICE void prepare() const { storage_.terms.prepare(); }

  FREENORM_DEVICE void start() const {
    const int place = threadIdx.x;
    if (params_.transform.has_norm && place < layout().size) {
      const int column = swapped_column(layout(), place);
#pragma unroll 1
      for (int kind = 0; kind < kTransformedKinds; ++kind) {
        const NormParams& norm = params_.transform.norms[kind];
        storage_.affines[kind].gain.set(place,
                                        norm.gain_offset + element_or(norm.weight, column, 0));
        storage_.affines[kind].bias.set(place, element_or(norm.bias, column, 0));
      }
    }
  }

  [[nodiscard]] FREENORM_DEVICE bool needs_helper() const { return params_.has_biases; }
  FREENORM_DEVICE void help(TilePlace place, int) {
    terms_.load(&params_.terms[place.linear], place);
  }

  FREENORM_DEVICE void hold(Accumulator<kTile.columns>& tile, const WarpRows& rows) {
    coord_ = rows.coord;
    linear_ = rows.linear;
    if (params_.has_biases) {
      terms_.use(rows, [&](const auto& terms) {
        for_each_strip(tile, [&](Strip& strip, int group) { terms.offset.add_to(strip, group); });
      });
    }
    if (params_.transform.has_norm && head_columns() > 0) {
      const auto rstd =
          normalize_heads(tile, head_columns(), layout().size, params_.transform.norms[kQuery]);
      if (params_.saves) {
        save(rstd);
      }
    }
    held_ = pack<Element>(tile);
  }

  template <class AdvanceMainloop>
  FREENORM_DEVICE void store_held(AdvanceMainloop advance_mainloop) {
    int epilogue_step = 0;
    const auto advance = [&](int = 0) { advance_mainloop(epilogue_step++); };
    if (head_columns() > 0) {
      UnitAngles angles[kStepUnits];
      request(angles, 0);
      if (params_.saves) {
        store(params_.normalized[linear_], advance);
      }
      swap_groups(held_, pair_distance(layout()));
#pragma unroll 1
      for (int first = 0; first < kUnits; first += kStepUnits) {
        advance();
        with_flag(layout().is_interleaved, [&](auto is_interleaved) FREENORM_INLINE_LAMBDA {
          transform_front<is_interleaved>(angles, first);
        });
        if (first + kStepUnits < kUnits) {
          request(angles, first + kStepUnits);
        }
      }
      swap_groups(held_, pair_distance(layout()));
    }
    store(params_.outputs[linear_], advance);
  }

 private:
  [[nodiscard]] FREENORM_DEVICE const HeadLayout& layout() const {
    return params_.transform.layout;
  }

  // How many columns, from the held tile's first on, are queries or keys.
  [[nodiscard]] FREENORM_DEVICE int head_columns() const {
    return params_.linears[linear_].key_end - coord_.column;
  }

  // Which of its head's units one of the tile's units is.
  [[nodiscard]] FREENORM_DEVICE int in_head(int unit) const {
    return unit & (static_cast<unsigned>(layout().size) / kUnitColumns - 1);
  }

  [[nodiscard]] FREENORM_DEVICE bool is_rotated(int unit) const {
    return in_head(unit) * kUnitColumns < layout().rotary_size;
  }

  FREENORM_DEVICE void save(const PerHead<kTile.columns>& rstd) const {
    const int lane = fresh_lane_index();
    const int row = coord_.row + own_row(lane);
    const int shift = __ffs(layout().size) - 1;
    float* heads = static_cast<float*>(params_.rstd.data) + row * params_.rstd.row_stride +
                   params_.linears[linear_].first_head;
    const bool writes = lane % kQuadSize < kHalves && row < params_.rstd.rows;
#pragma unroll
    for (int panel = 0; panel < kTile.panels(); ++panel) {
      const int column = panel * kPanelColumns;
      if (writes && column < head_columns() && (column & (layout().size - 1)) == 0) {
        heads[(coord_.column + column) >> shift] = rstd.panels[panel].own();
      }
    }
    __syncwarp();  // Lets the lanes rejoin here. See elect_one.
  }

  FREENORM_DEVICE void request(UnitAngles (&angles)[kStepUnits], int first) const {
    const unsigned block = static_cast<unsigned>(coord_.row) / kWarpRows % params_.angle_blocks;
    const uint4* entries = static_cast<const uint4*>(params_.angles) + fresh_lane_index() +
                           std::size_t{block} * (rotary_units(layout()) * kUnitAngleEntries);
#pragma unroll
    for (int i = 0; i < kStepUnits; ++i) {
      if (is_rotated(first + i)) {
        angles[i].request(entries + in_head(first + i) * kUnitAngleEntries);
      }
    }
  }

  // Transforms the units at the front of the held tile, and moves them to its back. So the loop
  // over the steps can stay rolled.
  template <bool kIsInterleaved>
  FREENORM_DEVICE void transform_front(const UnitAngles (&angles)[kStepUnits], int first) {
    const Packed before = held_;
#pragma unroll
    for (int i = 0; i < kUnits; ++i) {
      auto unit = before.template part<kUnitColumns>(i);
      if (i < kStepUnits && (first + i) * kUnitColumns < head_columns()) {
        unit =
            transformed<kIsInterleaved>(unpack<Element>(unit), first + i, angles[i % kStepUnits]);
      }
      held_.set_part((i + kUnits - kStepUnits) % kUnits, unit);
    }
  }

  template <bool kIsInterleaved>
  [[nodiscard]] FREENORM_DEVICE PackedFragment<kUnitColumns> transformed(
      Accumulator<kUnitColumns> values, int unit, const UnitAngles& angles) const {
    const bool is_query = coord_.column + unit * kUnitColumns < params_.linears[linear_].query_end;
    const Affine& affine = storage_.affines[is_query ? kQuery : kKey];
    if (params_.transform.has_norm) {
      const auto& gain = affine.gain.template part<kUnitColumns>(in_head(unit));
      for_each_strip(values, [&](Strip& strip, int group) { gain.scale(strip, group); });
    }
    if (__builtin_expect(params_.has_norm_biases, 0)) {
      const auto& bias = affine.bias.template part<kUnitColumns>(in_head(unit));
      for_each_strip(values, [&](Strip& strip, int group) { bias.add_to(strip, group); });
    }
    if (is_rotated(unit)) {
      angles.template rotate<kIsInterleaved>(values);
    }
    return pack<Element>(values);
  }

  template <class Advance>
  FREENORM_DEVICE void store(const CUtensorMap& map, Advance advance) const {
    HeldPanels<kTile.columns> panels;
    panels.hold(held_, coord_);
    panels.template store<Element>(writer_, map, advance);
  }

  const Params& params_;
  Storage& storage_;
  TermPipeline<kTile> terms_;
  OutputWriter writer_;

  Packed held_;
  TileCoord coord_;
  int linear_;
};

}  // namespace freenorm::detail
