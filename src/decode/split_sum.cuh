// Adds up the partial results of a cluster's warpgroups, always in the same order.
#pragma once

#include "decode/slice.cuh"
#include "hopper/cluster.cuh"
#include "norm/fragment_norm.cuh"

namespace freenorm::detail {

// A strip of the product, with its rows' sums of squares.
struct PartialStrip {
  Strip product;
  PerRow<float> squares;
};

// Parts stay in the order of the accumulator, so that every access is contiguous. Every consumer
// warp calls each member.
class SplitSum {
 public:
  FREENORM_DEVICE SplitSum(const DecodeShape& shape, std::byte* buffer, int warp)
      : slots_(reinterpret_cast<Slot*>(buffer)),
        splits_(shape.splits),
        thread_(row_warp_of(warp) * kWarpSize + lane_index()),
        warpgroup_(warp / kWarpsPerGroup),
        strips_(row_warp_of(warp) * kWarpRows + fragment_row(0) < shape.rows
                    ? shape.columns / DecodeShape::kColumnMultiple
                    : 0) {}

  template <int kColumns>
  FREENORM_DEVICE void publish(Accumulator<kColumns>& product, PerRow<float> squares) const {
    for_each_strip(product, [&](Strip& strip, int first_group) {
      if (const int index = first_group / Strip::kGroups; index < strips_) {
        write({strip, squares}, slot(index, warpgroup_));
      }
    });
  }

  // Call this once the consumers have synced. Adds the CTA's own parts, so that only one crosses
  // the cluster's slow network.
  FREENORM_DEVICE void add_within_cta() const {
#pragma unroll 1
    for (int index = warpgroup_; index < strips_; index += kWarpGroups) {
      PartialStrip total = read(slot(index, 0));
#pragma unroll
      for (int warpgroup = 1; warpgroup < kWarpGroups; ++warpgroup) {
        add(total, read(slot(index, warpgroup)));
      }
      write(total, slot(index, 0));
    }
  }

  // The cluster's warps share the strips of the tile's first `columns`. Calls
  // `function(first_group)` for each of this warp's, in the lanes that have a row.
  template <class Function>
  FREENORM_DEVICE void share_out(int columns, int own_rank, Function function) const {
    const int strips = min(strips_, columns / DecodeShape::kColumnMultiple);
#pragma unroll 1
    for (int index = own_rank + warpgroup_ * splits_; index < strips;
         index += kWarpGroups * splits_) {
      function(index * Strip::kGroups);
    }
  }

  // Call this once the cluster has synced.
  [[nodiscard]] FREENORM_DEVICE PartialStrip total(int first_group) const {
    Slot& own = slot(first_group / Strip::kGroups, 0);
    PartialStrip total = read(*in_rank(&own, 0));
#pragma unroll 1
    for (int rank = 1; rank < splits_; ++rank) {
      add(total, read(*in_rank(&own, rank)));
    }
    return total;
  }

 private:
  static constexpr int kWarpGroups = DecodeShape::kWarpGroups;

  // One warpgroup's part of a strip.
  struct Slot {
    float4 product[Strip::kGroups][kWarpGroupSize];
    float2 squares[kWarpGroupSize];
  };
  static_assert(sizeof(Slot) == DecodeShape::kPartialStripBytes);

  [[nodiscard]] FREENORM_DEVICE Slot& slot(int strip, int warpgroup) const {
    return slots_[strip * kWarpGroups + warpgroup];
  }

  FREENORM_DEVICE void write(const PartialStrip& part, Slot& slot) const {
#pragma unroll
    for (int group = 0; group < Strip::kGroups; ++group) {
      const auto [upper, lower] = part.product.pairs[group];
      slot.product[group][thread_] = {upper.x, upper.y, lower.x, lower.y};
    }
    slot.squares[thread_] = {part.squares.half[0], part.squares.half[1]};
  }

  [[nodiscard]] FREENORM_DEVICE PartialStrip read(const Slot& slot) const {
    const float4 left = slot.product[0][thread_];
    const float4 right = slot.product[1][thread_];
    const float2 squares = slot.squares[thread_];
    return {{{{{left.x, left.y}, {left.z, left.w}}, {{right.x, right.y}, {right.z, right.w}}}},
            {squares.x, squares.y}};
  }

  static FREENORM_DEVICE void add(PartialStrip& total, const PartialStrip& part) {
    total.product.for_each(
        [&](float2& pair, int group, int half) { pair += part.product.pairs[group][half]; });
    total.squares.half[0] += part.squares.half[0];
    total.squares.half[1] += part.squares.half[1];
  }

  Slot* slots_;
  int splits_;
  int thread_;  // The thread's index, as if the warps had their rows in order.
  int warpgroup_;
  int strips_;  // Zero in a lane that has no row.
};

}  // namespace freenorm::detail
