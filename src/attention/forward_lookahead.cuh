// A forward warp's next tile. Its pre-norm is measured while the tensor cores work on the one
// before.
#pragma once

#include "attention/forward_feed.cuh"
#include "attention/head_norms.cuh"
#include "hopper/panel.cuh"

namespace freenorm::detail {

// What a warp knows of its rows, where there are no registers for it.
struct RowNotes {
  RowScaling scalings[kWarpRows];
  Payload head_moments[kWarpRows];
};

// A warp's rows of one.
struct QueryTile {
  Ticket ticket;
  PackedFragment<kHeadSize> q;
  PerRow<RowScaling> scalings;
};

// Each member is for a whole warp, which calls the first four in order for every tile. After the
// last, they work on whatever the stage holds.
template <class Element>
class Lookahead {
 public:
  FREENORM_DEVICE Lookahead(const AttentionParams& params, ForwardStages& stages,
                            ForwardSignals& signals, RowNotes& notes, int warp)
      : params_(params),
        stages_(stages),
        signals_(signals),
        notes_(notes),
        options_(params.options),
        first_row_(warp % kWarpsPerGroup * kWarpRows),
        turn_(warp / kWarpsPerGroup) {}

  // Starts a round of the exchange. A row's two lanes write the same bits, here and below.
  FREENORM_DEVICE void measure(const HeadExchange& exchange) const {
    if (options_.has_pre_norm) {
      signals_.queries.wait_until_full(turn_);
      const Moments own = own_moments<kHeadSize>(
          [&](int group) { return unpack<Element>(rows().read_packed(group)); },
          options_.subtracts_mean);
      exchange.send(own);
      notes_.head_moments[own_row(fresh_lane_index())] = payload_of(own);
    }
  }

  // Ends it, and replaces the scalings.
  FREENORM_DEVICE void complete(HeadExchange& exchange) const {
    if (options_.has_pre_norm) {
      const int row = own_row(fresh_lane_index());
      const auto [mean, m2] = notes_.head_moments[row];
      const Moments token = receive_moments(exchange, {kHeadSize, mean, m2}, params_.columns);
      __syncwarp();
      notes_.scalings[row] = {token.mean, rstd(token, params_.pre_norm.eps)};
      __syncwarp();
    } else {
      signals_.queries.wait_until_full(turn_);
    }
  }

  [[nodiscard]] FREENORM_DEVICE QueryTile read() const {
    return {signals_.tickets[signals_.queries.stage_of(turn_)],
            rows().template read_all<kHeadSize>(), scalings()};
  }

  // The reads must have finished. Those of one warp do so in order.
  FREENORM_DEVICE void advance() {
    signals_.queries.release(turn_);
    turn_ += kAttentionGroups;
  }

  // Of the tile that was last completed.
  [[nodiscard]] FREENORM_DEVICE PerRow<RowScaling> scalings() const {
    return {notes_.scalings[fragment_row(0)], notes_.scalings[fragment_row(1)]};
  }

 private:
  [[nodiscard]] FREENORM_DEVICE PanelRow<Element> rows() const {
    return PanelRow<Element>(stages_.queries[signals_.queries.stage_of(turn_)] +
                             first_row_ * kLineBytes);
  }

  const AttentionParams& params_;
  ForwardStages& stages_;
  ForwardSignals& signals_;
  RowNotes& notes_;
  BlockOptions options_;
  int first_row_;
  std::uint32_t turn_;
};

}  // namespace freenorm::detail
