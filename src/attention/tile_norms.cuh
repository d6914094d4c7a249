// What both forward kernels do to a warp's rows around the attention: the norms and the outer
// residual, and saving what the backward pass needs.
#pragma once

#include "attention/head_norms.cuh"
#include "attention/lookahead.cuh"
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
  FREENORM_DEVICE TileNorms(const AttentionParams& params, const AttentionForwardParams& results,
                            const HeadNormStorage<kSize>& parameters, Panel<Element> panel)
      : params_(params),
        results_(results),
        parameters_(parameters),
        options_(params.options),
        panel_(panel) {}

  [[nodiscard]] FREENORM_DEVICE PackedRows pre_norm(const QueryTile<Queries>& tile) const {
    if (!options_.has_pre_norm) {
      __syncwarp();  // Without this, both branches would pay for the copy of q.
      return tile.q;
    }
    Rows rows = widen<Element>(tile.q);
    with_normalizer(tile.scalings, [&](auto normalize) { normalize(rows); });
    if (options_.has_pre_affine) {
      for_each_strip(rows,
                     [&](Strip& strip, int group) { parameters_.apply_pre_affine(strip, group); });
    }
    return pack<Element>(rows);
  }

  // Turns the post-norm's input into the final output. Also exchanges the next tile's moments.
  FREENORM_DEVICE PackedRows finish(Rows& rows, const PackedRows& q, Next& next,
                                    Moments next_moments, const RowPlace& place) const {
    if (options_.has_pre_norm || options_.has_post_norm) {
      // The last head records the pre-norm's statistics, and the first head the post-norm's.
      if (results_.saves_statistics && place.coord.head == params_.heads - 1) {
        const RowScaling own = next.latest_scalings().own();
        record(results_.statistics.pre_mean, place, own.mean);
        record(results_.statistics.pre_rstd, place, own.rstd);
      }
      const PerRow<float> rstd = next.exchange(next_moments, own_sums(rows, false).squares);
      if (options_.has_post_norm) {
        scale_rows(rows, rstd);
        if (results_.saves_statistics && place.coord.head == 0) {
          record(results_.statistics.post_rstd, place, rstd.own());
        }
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
