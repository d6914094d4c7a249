// Holds a forward warp's next tile, and finds the statistics of both norms.
//
// The next tile is measured while the tensor cores work on the current tile. One round of the
// exchange then serves the next tile's pre-norm and the current tile's post-norm.
#pragma once

#include "attention/attention_params.h"
#include "attention/query_pipeline.cuh"
#include "attention/widen.cuh"
#include "hopper/panel.cuh"
#include "norm/fragment_norm.cuh"
#include "norm/row_exchange.cuh"

namespace freenorm::detail {

template <class Queries>
using ForwardExchange = RowExchange<Queries::kWarpGroups * kTileRows, Queries::kSize,
                                    Queries::kPeersAtOnce, kForwardMessages>;

// The scalings that the four lanes of a quad find, in the order of the lanes.
struct alignas(16) QuadScalings {
  PerRow<RowScaling> next_pre_norm;
  PerRow<RowScaling> post_norm;
};

using WarpScalings = QuadScalings[kWarpSize / kQuadSize];

// A warp's rows of a tile.
template <class Queries>
struct QueryTile {
  typename Queries::TileInfo info;
  PackedFragment<Queries::kSize> q;
  PerRow<RowScaling> scalings;
};

// A whole warp calls each member. For every tile it calls `sum`, `measure`, `exchange`, `read` and
// `advance`, in that order. With no norm, it may skip `exchange`. After the last tile, the members
// work on whatever the stage holds.
template <class Element, class Queries>
class Lookahead {
  static constexpr int kSize = Queries::kSize;

 public:
  FREENORM_DEVICE Lookahead(const AttentionParams& params, typename Queries::Tiles& tiles,
                            Queries& queries, WarpScalings& scalings,
                            const ForwardExchange<Queries>& exchange, int warp)
      : params_(params),
        tiles_(tiles),
        queries_(queries),
        scalings_(scalings),
        exchange_(exchange),
        options_(params.options),
        first_row_(warp % kWarpsPerGroup * kWarpRows),
        count_(warp / kWarpsPerGroup) {}

  // Runs `sum`, `measure`, `exchange` and `read` for a tile on which nothing has been done ahead.
  FREENORM_DEVICE QueryTile<Queries> start() {
    exchange(measure(sum()), 0);
    const QueryTile<Queries> tile = read();
    tma_store_fence();
    return tile;
  }

  // Waits for the next tile, and sums its rows. `sum` and `measure` are separate so that each of
  // the two products can hide one of them.
  [[nodiscard]] FREENORM_DEVICE PerRow<Sums> sum() const {
    queries_.stages.consumer_wait(count_);
    return options_.has_pre_norm ? lane_sums_of<kSize>([&](int group) { return strip(group); })
                                 : PerRow<Sums>{};
  }

  // The moments of the lane's own row, within this head.
  [[nodiscard]] FREENORM_DEVICE Moments measure(PerRow<Sums> sums) const {
    return options_.has_pre_norm
               ? own_moments<kSize>(
                     sums, [&](int group) { return strip(group); }, options_.subtracts_mean)
               : Moments{kSize};
  }

  // Exchanges the next tile's moments and the current tile's sum of squares, both for the lane's
  // own row. Returns the post-norm's rstd.
  FREENORM_DEVICE PerRow<float> exchange(Moments next, float squares) {
    const bool has_post_norm = quad_lane() >= kHalves;
    const Moments token = over_heads(has_post_norm ? Moments{kSize, 0, squares} : next);
    const float eps = has_post_norm ? params_.post_norm.eps : params_.pre_norm.eps;
    __syncwarp();  // Guards overwriting the scalings that other lanes were reading.
    reinterpret_cast<RowScaling*>(scalings_)[lane_index()] = {token.mean, rstd(token, eps)};
    __syncwarp();
    const PerRow<RowScaling> rows = scalings_[quad_index()].post_norm;
    return {rows.half[0].rstd, rows.half[1].rstd};
  }

  [[nodiscard]] FREENORM_DEVICE QueryTile<Queries> read() const {
    return {queries_.tile_infos[queries_.stages.stage_of(count_)],
            rows().template read_all<kSize>(), latest_scalings()};
  }

  // Releases the tile's stage. The warp must have finished reading it.
  FREENORM_DEVICE void advance() {
    queries_.stages.consumer_release(count_);
    count_ += Queries::kWarpGroups;
  }

  // The pre-norm's scalings, from the latest exchange.
  [[nodiscard]] FREENORM_DEVICE PerRow<RowScaling> latest_scalings() const {
    return scalings_[quad_index()].next_pre_norm;
  }

 private:
  [[nodiscard]] FREENORM_DEVICE PanelRow<Element> rows() const {
    return PanelRow<Element>(tiles_[queries_.stages.stage_of(count_)] + first_row_ * kLineBytes);
  }

  [[nodiscard]] FREENORM_DEVICE Strip strip(int first_group) const {
    return widen<Element>(rows().read_packed(first_group));
  }

  // Heads are equally wide, so each can count as one value that has a variance of its own. Any
  // head's mean is near enough to the token's to sum around, which is cheaper than merging in
  // pairs.
  FREENORM_DEVICE Moments over_heads(Moments own) {
    constexpr float kPerColumn = 1.0F / kSize;
    const float variance = own.m2 * kPerColumn;
    exchange_.send(Moments{1, own.mean, variance});
    const Sums sums =
        exchange_.receive(Sums{0, variance}, {own.mean, 0}, [&](Sums total, float, Payload head) {
          total.squares += head.second;
          total.add(head.first - own.mean);
          return total;
        });
    return moments_around(own.mean, params_.columns * kPerColumn, sums.values, sums.squares);
  }

  const AttentionParams& params_;
  typename Queries::Tiles& tiles_;
  Queries& queries_;
  WarpScalings& scalings_;
  ForwardExchange<Queries> exchange_;
  NormOptions options_;
  int first_row_;
  std::uint32_t count_;
};

}  // namespace freenorm::detail
