// Gathers the moments of a warp's 16 rows from the swizzled boxes that the tensor cores read.
#pragma once

#include "device/chunk.cuh"
#include "hopper/fragment.cuh"
#include "norm/pivoted_sums.h"

namespace freenorm::detail {

struct MeasuredBox {
  const std::byte* data;
  int line;  // The line that has the first of the warp's rows.
  int lane;
  int columns_left;  // In the rows, from this box on. A multiple of 8; zeros follow.
  bool is_first;     // The box starts new rows.
};

// Each of a quad's two rows is served by the two lanes whose own row it is: half `quad_lane() % 2`.
// A whole warp calls each member.
template <class Element>
class BoxMoments {
  static constexpr int kLineChunks = kLineBytes / sizeof(Chunk<Element>);

 public:
  static constexpr int kLoads = kLineChunks / 2;

  // Calls `meanwhile(load)` during each of the loads.
  template <class Meanwhile>
  FREENORM_DEVICE void add(const MeasuredBox& box, bool subtracts_mean, Meanwhile meanwhile) {
    if (box.is_first) {
      seen_ = {};
    }
    if (!subtracts_mean) {
      seen_.squares += sum_over(reader(box, meanwhile), [](Sums& sums, float value, int) {
                         sums.squares = fmaf(value, value, sums.squares);
                       }).squares;
      return;
    }
    Sums batch =
        sum_over(reader(box, meanwhile), [](Sums& sums, float value, int) { sums.add(value); });
    if (box.is_first) {
      pivot_ = pivot_for(in_row(batch), static_cast<float>(min(box.columns_left, kBoxColumns)));
    }
    // A row with no pivot gets the same bits again, and so does not depend on its neighbours.
    if (__builtin_expect(__any_sync(kWholeWarp, pivot_ != 0), 0)) {
      const int lane = fresh_lane_index();
      batch = sum_over<1>(reader(box, [](int) {}), [&](Sums& sums, float value, int load) {
        sums.add(value - (column_of(load, lane) < box.columns_left ? pivot_ : 0));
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
  static FREENORM_DEVICE int position(int load, int lane) {
    return lane % kLineChunks ^ flips(load);
  }
  static FREENORM_DEVICE int flips(int load) { return load + (load & 2); }

  static FREENORM_DEVICE int column_of(int load, int lane) {
    return (position(load, lane) ^ quad_index(lane)) * kChunkElements;
  }

  static FREENORM_DEVICE Sums in_row(Sums own) {
    return merge(own, Sums{__shfl_xor_sync(kWholeWarp, own.values, kHalves),
                           __shfl_xor_sync(kWholeWarp, own.squares, kHalves)});
  }

  // Returns a function from the number of a load to its chunk.
  template <class Meanwhile>
  static FREENORM_DEVICE auto reader(const MeasuredBox& box, Meanwhile meanwhile) {
    constexpr int kChunkBytes = sizeof(Chunk<Element>);
    // Only this offset keeps a register between boxes. Any more would slow an activation.
    const int first =
        opaque((box.line + own_row(box.lane)) * kLineBytes + position(0, box.lane) * kChunkBytes);
    return [=, data = box.data](int load) {
      const auto chunk =
          *reinterpret_cast<const Chunk<Element>*>(data + (first ^ flips(load) * kChunkBytes));
      meanwhile(load);
      return chunk;
    };
  }

  // Calls `add(sums, value, load)`. Two chains cover an addition's latency.
  template <int kUnroll = kLoads, class Read, class Add>
  static FREENORM_DEVICE Sums sum_over(Read read, Add add) {
    Sums chains[2];
#pragma unroll kUnroll
    for (int load = 0; load < kLoads; ++load) {
      WideChunk values;
      read(load).unpack_to(values);
      for_each_element([&](int i) { add(chains[i % 2], values[i], load); });
    }
    return merge(chains[0], chains[1]);
  }

  float pivot_ = 0;
  Sums seen_;  // The sums of `value - pivot_`. RMSNorm leaves all but the squares at zero.
};

}  // namespace freenorm::detail
