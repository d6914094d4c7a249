// Measures the rows of x as they pass on their way to the tensor cores.
//
// A CTA that has several tiles in a row measures only during the first. There is a class for each
// schedule, and a whole consumer warp calls each member. See GemmEpilogue.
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

// What both schedules share.
class RowMeasure {
 public:
  FREENORM_DEVICE RowMeasure(const MeasuredRowsParams& params, int warp)
      : params_(params), line_(warp % kWarpsPerGroup * kWarpRows) {}

  FREENORM_DEVICE void expect(TilePlace place) { tile_ = place; }

  [[nodiscard]] FREENORM_DEVICE bool observes() const {
    return params_.normalizes && tile_.has_new_rows();
  }

 protected:
  [[nodiscard]] FREENORM_DEVICE MeasuredBox box(const std::byte* x, int k_block, int lane) const {
    return {x, line_, lane, params_.k - k_block * kBlockK, k_block == 0};
  }

  // Returns the scaling of the lane's own row.
  template <class Element>
  [[nodiscard]] FREENORM_DEVICE RowScaling scaling_of(const BoxMoments<Element>& moments) const {
    const Moments row = moments.moments(params_.k);
    return {row.mean * varies(row),
            rstd(row, params_.eps) * (params_.subtracts_mean ? varies(row) : 1)};
  }

  const MeasuredRowsParams& params_;
  int line_;  // The first of the warp's rows in a row block.
  TilePlace tile_{.history = TilePlace::kHasNewRows};
};

// On the interleaved schedule, a warp keeps its rows' moments in registers.
template <class Element>
class OwnRows : public RowMeasure {
 public:
  struct Storage {};

  FREENORM_DEVICE OwnRows(const MeasuredRowsParams& params, Storage&, int warp)
      : RowMeasure(params, warp) {}

  template <class Multiply>
  FREENORM_DEVICE void observe(const std::byte* x, int k_block, Multiply multiply) {
    static_assert(BoxMoments<Element>::kLoads == kMmasPerKBlock);
    multiply([&](auto issue) {
      moments_.add(box(x, k_block, lane_index()), params_.subtracts_mean, issue);
    });
  }

  FREENORM_DEVICE void conclude() {
    const RowScaling own = scaling_of(moments_);
    scalings_.rstd = share_in_quad(params_.normalizes ? own.rstd : 1);
    scalings_.mean = share_in_quad(own.mean);
  }

  [[nodiscard]] FREENORM_DEVICE RowScalings scalings(int) const { return scalings_; }

 private:
  BoxMoments<Element> moments_;
  RowScalings scalings_;
};

// Under ping-pong, one warpgroup measures for both, and leaves the result in shared memory. All
// addresses come from a fresh lane index, since no register is free to keep one.
template <TileShape kTile, class Element>
class SharedRows : public RowMeasure {
 public:
  // New rows take the set that the previous tile, which may not have been stored yet, does not use.
  struct Storage {
    RowScaling sets[2][kTile.rows];
  };

  FREENORM_DEVICE SharedRows(const MeasuredRowsParams& params, Storage& storage, int warp)
      : RowMeasure(params, warp), storage_(storage) {}

  FREENORM_DEVICE void expect(TilePlace place) {
    RowMeasure::expect(place);
    lane_ = fresh_lane_index();
    for (auto& moments : moments_) {
      moments = {};  // Shows the compiler that the epilogue may have their registers.
    }
  }

  template <class Multiply>
  FREENORM_DEVICE void observe(const std::byte* x, int k_block, Multiply multiply) {
    multiply(BackToBack{});
#pragma unroll
    for (int block = 0; block < kTile.own_row_blocks(); ++block) {
      moments_[block].add(box(x + block * kBoxBytes, k_block, lane_), params_.subtracts_mean,
                          [](int) {});
    }
  }

  FREENORM_DEVICE void conclude() const {
    if (observes()) {
#pragma unroll
      for (int block = 0; block < kTile.own_row_blocks(); ++block) {
        rows_of(block)[own_row(fresh_lane_index())] = scaling_of(moments_[block]);
      }
    }
  }

  [[nodiscard]] FREENORM_DEVICE RowScalings scalings(int row_block) const {
    if (!params_.normalizes) {
      return {{0, 0}, {1, 1}};
    }
    const int lane = fresh_lane_index();
    const RowScaling upper = rows_of(row_block)[fragment_row(0, lane)];
    const RowScaling lower = rows_of(row_block)[fragment_row(1, lane)];
    return {{upper.mean, lower.mean}, {upper.rstd, lower.rstd}};
  }

 private:
  [[nodiscard]] FREENORM_DEVICE RowScaling* rows_of(int row_block) const {
    return &storage_.sets[tile_.row_parity()][row_block * kWarpGroupRows + line_];
  }

  Storage& storage_;
  int lane_;
  BoxMoments<Element> moments_[kTile.own_row_blocks()];
};

template <TileShape kTile, class Element>
using MeasuredRows =
    std::conditional_t<kTile.is_ping_pong, SharedRows<kTile, Element>, OwnRows<Element>>;

}  // namespace freenorm::detail
