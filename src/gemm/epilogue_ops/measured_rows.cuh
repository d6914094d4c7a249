// Measures the rows of x as they pass on their way to the tensor cores.
//
// A CTA that has several tiles in a row measures only during the first.
#pragma once

#include "gemm/epilogue.cuh"
#include "gemm/epilogue_ops/measured_rows_params.h"
#include "norm/box_moments.cuh"
#include "norm/fragment_norm.cuh"

namespace freenorm::detail {

struct RowScalings {
  PerRow<float> mean;
  PerRow<float> rstd;

  [[nodiscard]] FREENORM_DEVICE RowScaling of(int half) const {
    return {mean.half[half], rstd.half[half]};
  }
};

// A whole consumer warp calls each member. See GemmEpilogue.
template <TileShape kTile, class Element>
class MeasuredRows {
  static constexpr int kRowBlocks = kTile.own_row_blocks();

  // Under ping-pong, one warpgroup measures for both. It writes the set that the previous tile,
  // which the other may still be storing, does not use.
  struct SharedScalings {
    RowScaling sets[2][kTile.rows];
  };
  struct Nothing {};

 public:
  using Storage = std::conditional_t<kTile.is_ping_pong, SharedScalings, Nothing>;

  FREENORM_DEVICE MeasuredRows(const MeasuredRowsParams& params, Storage& storage, int warp)
      : params_(params),
        storage_(storage),
        line_(warp % kWarpsPerGroup * kWarpRows),
        measures_(params.normalizes) {}

  FREENORM_DEVICE void expect(TilePlace place) {
    measures_ = params_.normalizes && place.has_new_rows();
    if constexpr (kTile.is_ping_pong) {
      set_ = place.row_parity();
      lane_ = fresh_lane_index();
      for (auto& moments : moments_) {
        moments = {};  // Frees their registers for the epilogue.
      }
    }
  }

  [[nodiscard]] FREENORM_DEVICE bool observes() const { return measures_; }

  template <class Multiply>
  FREENORM_DEVICE void observe(const std::byte* x, int row_block, int k_block, Multiply multiply) {
    const MeasuredBox box{x, line_, lane_, params_.k - k_block * kBlockK, k_block == 0};
    BoxMoments<Element>& moments = moments_[row_block];
    if constexpr (kTile.is_ping_pong) {
      moments.add_at_once(box, params_.subtracts_mean, [&] { multiply(BackToBack{}); });
    } else {
      static_assert(BoxMoments<Element>::kLoads == kMmasPerKBlock);
      multiply([&](auto issue) { moments.add(box, params_.subtracts_mean, issue); });
    }
  }

  FREENORM_DEVICE void conclude() {
    if constexpr (!kTile.is_ping_pong) {
      const RowScaling own = own_scaling(0);
      scalings_.rstd = share_in_quad(params_.normalizes ? own.rstd : 1);
      scalings_.mean = share_in_quad(own.mean);
    } else if (measures_) {
#pragma unroll
      for (int block = 0; block < kRowBlocks; ++block) {
        shared_rows(block)[own_row(fresh_lane_index())] = own_scaling(block);
      }
    }
  }

  // Follows `conclude`.
  [[nodiscard]] FREENORM_DEVICE RowScalings scalings(int row_block) const {
    if constexpr (kTile.is_ping_pong) {
      if (!params_.normalizes) {
        return {{0, 0}, {1, 1}};
      }
      const int lane = fresh_lane_index();
      const RowScaling top = shared_rows(row_block)[fragment_row(0, lane)];
      const RowScaling bottom = shared_rows(row_block)[fragment_row(1, lane)];
      return {{top.mean, bottom.mean}, {top.rstd, bottom.rstd}};
    } else {
      return scalings_;
    }
  }

 private:
  [[nodiscard]] FREENORM_DEVICE RowScaling own_scaling(int row_block) const {
    const Moments row = moments_[row_block].moments(params_.k);
    return {row.mean * varies(row),
            rstd(row, params_.eps) * (params_.subtracts_mean ? varies(row) : 1)};
  }

  [[nodiscard]] FREENORM_DEVICE RowScaling* shared_rows(int row_block) const {
    return &storage_.sets[set_][row_block * kWarpGroupRows + line_];
  }

  const MeasuredRowsParams& params_;
  Storage& storage_;
  int line_;  // The first of the warp's rows in a row block.
  int lane_ = lane_index();
  bool measures_;
  int set_ = 0;
  BoxMoments<Element> moments_[kRowBlocks];
  RowScalings scalings_;
};

}  // namespace freenorm::detail
