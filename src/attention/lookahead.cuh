// A forward warp's next tile, and the statistics of both norms.
//
// The next tile is measured while the tensor cores work on this one. One round of the exchange then
// serves its pre-norm and this one's post-norm.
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

// What the four lanes of a quad find, in their order.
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

// Each member is for a whole warp, which goes from `sum` to `advance` for every tile. With no
// norm, it may skip `exchange`. After the last tile, they work on whatever the stage holds.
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

  // Goes from `sum` to `read` for the first tile, which has no other before it.
  FREENORM_DEVICE QueryTile<Queries> start() {
    exchange(measure(sum()), 0);
    const QueryTile<Queries> tile = read();
    tma_store_fence();
    return tile;
  }

  // Waits for the tile. This and the next are apart so that each product can hide one.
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

  // Takes those, and the same row's sum of squares for the post-norm, whose rstd it returns.
  FREENORM_DEVICE PerRow<float> exchange(Moments next, float squares) {
    const bool has_post_norm = quad_lane() >= kHalves;
    const Moments token = over_heads(has_post_norm ? Moments{kSize, 0, squares} : next);
    const float eps = has_post_norm ? params_.post_norm.eps : params_.pre_norm.eps;
    __syncwarp();  // Every lane has read the latest scalings.
    reinterpret_cast<RowScaling*>(scalings_)[lane_index()] = {token.mean, rstd(token, eps)};
    __syncwarp();
    const PerRow<RowScaling> rows = scalings_[quad_index()].post_norm;
    return {rows.half[0].rstd, rows.half[1].rstd};
  }

  [[nodiscard]] FREENORM_DEVICE QueryTile<Queries> read() const {
    return {queries_.tile_infos[queries_.stages.stage_of(count_)],
            rows().template read_all<kSize>(), latest_scalings()};
  }

  // The reads must have finished.
  FREENORM_DEVICE void advance() {
    queries_.stages.consumer_release(count_);
    count_ += Queries::kWarpGroups;
  }

  // The pre-norm's, from the last exchange.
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
  // one's mean is near enough to the token's to sum around, which is cheaper than merging in pairs.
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
