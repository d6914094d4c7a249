// What both forward kernels do to a warp's rows around the attention: the norms and the outer
// residual, and saving what the backward pass needs.
#pragma once

#include "attention/head_norms.cuh"
#include "attention/lookahead.cuh"
#include "attention/pair_math.cuh"
#include "attention/row_writer.cuh"
#include "attention/widen.cuh"

namespace freenorm::detail {

// Where a warp's 16 rows belong.
struct RowPlace {
  HeadCoord coord;
  int end;    // Only the rows from zero to before `end` exist.
  int token;  // The token of row zero.
};

// A whole warp calls each member.
template <class Element, class Queries, Columns kStored = Columns::kAll>
class TileNorms {
  static constexpr int kSize = Queries::kSize;
  using Rows = Accumulator<kSize>;
  using PackedRows = PackedFragment<kSize>;
  using Next = Lookahead<Element, Queries>;

 public:
  FREENORM_DEVICE TileNorms(const AttentionParams& params, NormOptions options,
                            const AttentionForwardParams& results,
                            const HeadNormStorage<kSize>& parameters, Panel<Element> panel)
      : params_(params),
        results_(results),
        parameters_(parameters),
        options_(options),
        panel_(panel) {}

  [[nodiscard]] FREENORM_DEVICE PackedRows pre_norm(const QueryTile<Queries>& tile) const {
    if (!options_.has_pre_norm) {
      __syncwarp();  // Without this, both branches would pay for the copy of q.
      return tile.q;
    }
    Rows rows = normalized(tile);
    if (options_.has_pre_affine) {
      for_each_strip(rows,
                     [&](Strip& strip, int group) { parameters_.apply_pre_affine(strip, group); });
    }
    return pack<Element>(rows);
  }

  // Like `pre_norm`, but a last bit may differ. Softmax cannot use this, since its backward pass
  // must find the very same scores.
  [[nodiscard]] FREENORM_DEVICE PackedRows quick_pre_norm(const QueryTile<Queries>& tile) const {
    if (!kHasPairMath<Element> || !options_.has_pre_norm || options_.has_pre_affine) {
      return pre_norm(tile);
    }
    PackedRows n = tile.q;
    n.for_each([&](std::uint32_t& pair, int, int half) {
      const auto [mean, rstd] = tile.scalings.half[half];
      pair = PairFactor::of(rstd).times(pair, in_both_halves(-mean * rstd));
    });
    const auto is_off_centre = [&](int half) {
      constexpr float kLargeMean = 0.5F;  // In standard deviations. Its rounding would show.
      return fabsf(tile.scalings.half[half].mean * tile.scalings.half[half].rstd) > kLargeMean;
    };
    if (__builtin_expect(__any_sync(kWholeWarp, is_off_centre(0) || is_off_centre(1)), 0)) {
      // Only those rows change, since a row's bits must not depend on its neighbours.
      normalized(tile).for_each([&](float2 pair, int group, int half) {
        n.pairs[group][half] = is_off_centre(half) ? pack<Element>(pair) : n.pairs[group][half];
      });
    }
    return n;
  }

  // Turns the post-norm's input into the final output. Also exchanges the next tile's moments.
  FREENORM_DEVICE PackedRows finish(Rows& rows, const PackedRows& q, Next& next,
                                    Moments next_moments, const RowPlace& place) const {
    if (options_.has_pre_norm || options_.has_post_norm) {
      const PerRow<float> rstd = exchange(rows, next, next_moments, place);
      if (options_.has_post_norm) {
        scale_rows(rows, rstd);
      }
    }
    PackedRows output = save_and_apply_gain(rows, place);
    if (options_.outer_residual) {
      output.for_each([&](std::uint32_t& pair, int group, int half) {
        pair = add_packed<Element>(pair, q.pairs[group][half]);
      });
    }
    return output;
  }

  // Like `finish`, for a bare block. Only the short-KV kernel gains by this.
  FREENORM_DEVICE PackedRows finish_in_pairs(Rows& rows, const PackedRows& q, Next& next,
                                             Moments next_moments, const RowPlace& place) const
    requires kHasPairMath<Element>
  {
    const PackedRows packed = pack<Element>(rows);
    const PerRow<float> rstd = exchange(rows, next, next_moments, place);
    const auto normalized_plus = [&](PackedRows sum) {
      sum.for_each([&](std::uint32_t& pair, int group, int half) {
        pair = PairFactor::of(rstd.half[half]).times(packed.pairs[group][half], pair);
      });
      return sum;
    };
    if (results_.normalized.data != nullptr) {
      save(results_.normalized, place, normalized_plus({}));
    }
    return normalized_plus(q);
  }

  // `save` and `record` skip a result that is not wanted.
  template <class Pair>
  FREENORM_DEVICE void save(const Heads& result, const RowPlace& place,
                            const Fragment<Pair, kSize>& rows) const {
    if (result.data != nullptr) {
      RowWriter<Element, kStored>(result, place.coord, place.end, panel_).store(rows);
    }
  }

  static FREENORM_DEVICE void record(float* statistic, const RowPlace& place, float own) {
    const int row = place.coord.row + own_row(fresh_lane_index());
    if (statistic != nullptr && is_below(row, place.end)) {
      statistic[place.token + row] = own;
    }
  }

  FREENORM_DEVICE void store_output(const RowPlace& place, const PackedRows& output) const {
    RowWriter<Element, kStored>(results_.output, place.coord, place.end, panel_).store(output);
  }

 private:
  static FREENORM_DEVICE Rows normalized(const QueryTile<Queries>& tile) {
    Rows rows = widen<Element>(tile.q);
    with_normalizer(tile.scalings, [&](auto normalize) { normalize(rows); });
    return rows;
  }

  // Returns the post-norm's rstd. The last head records the pre-norm's statistics, and the first
  // head the post-norm's.
  FREENORM_DEVICE PerRow<float> exchange(Rows& rows, Next& next, Moments next_moments,
                                         const RowPlace& place) const {
    if (results_.saves_statistics && place.coord.head == params_.heads - 1) {
      const RowScaling own = next.latest_scalings().own();
      record(results_.statistics.pre_mean, place, own.mean);
      record(results_.statistics.pre_rstd, place, own.rstd);
    }
    const PerRow<float> rstd = next.exchange(next_moments, own_sums(rows, false).squares);
    if (results_.saves_statistics && place.coord.head == 0) {
      record(results_.statistics.post_rstd, place, rstd.own());
    }
    return rstd;
  }

  FREENORM_DEVICE PackedRows save_and_apply_gain(Rows& normalized, const RowPlace& place) const {
    if (options_.has_post_gain) {
      save(results_.normalized, place, normalized);
      for_each_strip(normalized,
                     [&](Strip& strip, int group) { parameters_.post_gain.scale(strip, group); });
    }
    const PackedRows packed = pack<Element>(normalized);
    if (!options_.has_post_gain) {
      save(results_.normalized, place, packed);
    }
    return packed;
  }

  const AttentionParams& params_;
  const AttentionForwardParams& results_;
  const HeadNormStorage<kSize>& parameters_;
  NormOptions options_;
  Panel<Element> panel_;
};

}  // namespace freenorm::detail
