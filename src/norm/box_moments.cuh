// Gathers the moments of a warp's 16 rows from the swizzled boxes that the tensor cores read.
#pragma once

#include "device/chunk.cuh"
#include "norm/pivoted_sums.h"
#include "warp/fragment.cuh"

namespace freenorm::detail {

// Each of a quad's two rows is served by the two lanes whose own row it is: half `quad_lane() % 2`.
// A whole warp calls each member.
template <class Element>
class BoxMoments {
  static constexpr int kLineChunks = kLineBytes / sizeof(Chunk<Element>);

 public:
  static constexpr int kLoads = kLineChunks / 2;

  FREENORM_DEVICE BoxMoments(int warp, bool subtracts_mean)
      : warp_(warp % kWarpsPerGroup), subtracts_mean_(subtracts_mean) {}

  // Takes a box in which the rows have `columns_left`, a multiple of 8; past them it holds zeros. A
  // box that `is_first` starts new rows. Calls `meanwhile(load)` during each of the loads.
  template <class Meanwhile>
  FREENORM_DEVICE void add(const std::byte* box, int columns_left, bool is_first,
                           Meanwhile meanwhile) {
    if (is_first) {
      seen_ = {};
    }
    if (!subtracts_mean_) {
      seen_.squares += sum_over(box, meanwhile, [](Sums& sums, float value, int) {
                         sums.squares = fmaf(value, value, sums.squares);
                       }).squares;
      return;
    }
    Sums batch = sum_over(box, meanwhile, [](Sums& sums, float value, int) { sums.add(value); });
    if (is_first) {
      pivot_ = pivot_for(in_row(batch), static_cast<float>(min(columns_left, kBoxColumns)));
      any_pivot_ = __any_sync(kWholeWarp, pivot_ != 0);
    }
    // A row with no pivot gets the same bits again, and so does not depend on its neighbours.
    if (__builtin_expect(any_pivot_, 0)) {
      batch = sum_over<1>(
          box, [](int) {},
          [&](Sums& sums, float value, int column) {
            sums.add(value - (column < columns_left ? pivot_ : 0));
          });
    }
    seen_ = merge(seen_, batch);
  }

  // The moments of the lane's own row, over boxes that had `columns` in all.
  [[nodiscard]] FREENORM_DEVICE Moments moments(int columns) const {
    const Sums row = in_row(seen_);
    Moments result =
        moments_around(pivot_, static_cast<float>(max(columns, 1)), row.values, row.squares);
    result.count = static_cast<float>(columns);
    return result;
  }

 private:
  // Sums take a line's chunks in any order. In the order chosen here, eight adjacent lanes never
  // share a bank, and the two lanes of a row, whose indices differ in bit 1, split the line between
  // them.
  static FREENORM_DEVICE int position(int load) { return lane_index() % kLineChunks ^ flips(load); }
  static FREENORM_DEVICE int flips(int load) { return load + (load & 2); }

  static FREENORM_DEVICE int column_at(int position) {
    return (position ^ quad_index()) * kChunkElements;
  }

  static FREENORM_DEVICE Sums in_row(Sums own) {
    return merge(own, Sums{__shfl_xor_sync(kWholeWarp, own.values, kHalves),
                           __shfl_xor_sync(kWholeWarp, own.squares, kHalves)});
  }

  // Calls `add(sums, value, the first column of its chunk)`. Two chains cover an addition's
  // latency.
  template <int kUnroll = kLoads, class Meanwhile, class Add>
  FREENORM_DEVICE Sums sum_over(const std::byte* box, Meanwhile meanwhile, Add add) const {
    Sums chains[2];
    constexpr int kChunkBytes = sizeof(Chunk<Element>);
    // Only this offset keeps a register between boxes. Any more would slow an activation.
    const int first =
        opaque((warp_ * kWarpRows + own_row()) * kLineBytes + position(0) * kChunkBytes);
#pragma unroll kUnroll
    for (int load = 0; load < kLoads; ++load) {
      const auto chunk =
          *reinterpret_cast<const Chunk<Element>*>(box + (first ^ flips(load) * kChunkBytes));
      meanwhile(load);
      WideChunk values;
      chunk.unpack_to(values);
      for_each_element([&](int i) { add(chains[i % 2], values[i], column_at(position(load))); });
    }
    return merge(chains[0], chains[1]);
  }

  int warp_;
  bool subtracts_mean_;
  bool any_pivot_ = false;
  float pivot_ = 0;
  Sums seen_;  // The sums of `value - pivot_`. RMSNorm leaves all but the squares at zero.
};

}  // namespace freenorm::detail
