// The norm's arithmetic over the accumulator layout.
//
// Work that is done once per row goes to alternate lanes, so that a quad does both of its rows at
// once. A lane's "own" row is half `quad_lane() % 2`.
#pragma once

#include "hopper/fragment.cuh"
#include "norm/held_part.h"

namespace freenorm::detail {

FREENORM_DEVICE PerRow<float> share_in_quad(float own) {
  return {__shfl_sync(kWholeWarp, own, 0, kQuadSize), __shfl_sync(kWholeWarp, own, 1, kQuadSize)};
}

// Folds the lane's values in each row with `sum = step(sum, value)`. Four independent chains cover
// the latency of an addition.
template <int kColumns, class Step>
FREENORM_DEVICE PerRow<float> lane_sums(Accumulator<kColumns>& tile, Step step) {
  float2 chains[kHalves] = {};
  tile.for_each([&](float2 pair, int, int half) {
    chains[half] = {step(chains[half].x, pair.x), step(chains[half].y, pair.y)};
  });
  return {chains[0].x + chains[0].y, chains[1].x + chains[1].y};
}

// The sum over the quad, for the lane's own row.
FREENORM_DEVICE float own_row_sum(PerRow<float> sums) {
  const bool owns_upper = quad_lane() % kHalves == 0;
  const float kept = owns_upper ? sums.half[0] : sums.half[1];
  const float given = owns_upper ? sums.half[1] : sums.half[0];
  const float sum = kept + __shfl_xor_sync(kWholeWarp, given, 1);
  return sum + __shfl_xor_sync(kWholeWarp, sum, 2);
}

// Subtracts each row's own pivot from its first `columns`, a multiple of 8.
template <int kColumns>
FREENORM_DEVICE void subtract_pivots(Accumulator<kColumns>& tile, int columns, float own_pivot) {
  const PerRow<float> pivot = share_in_quad(own_pivot);
  tile.for_each([&](float2& pair, int group, int half) {
    if (group * kGroupColumns < columns) {
      pair = {pair.x - pivot.half[half], pair.y - pivot.half[half]};
    }
  });
}

template <int kColumns>
FREENORM_DEVICE void scale_rows(Accumulator<kColumns>& tile, float own_scale) {
  const PerRow<float> scale = share_in_quad(own_scale);
  tile.for_each([&](float2& pair, int, int half) {
    pair = {pair.x * scale.half[half], pair.y * scale.half[half]};
  });
}

// A finished tile, packed into half the registers until the statistics of its whole rows are known.
template <int kColumns>
class HeldTile {
 public:
  // Takes over the first `columns` of `tile`: a multiple of 8. The values past them must be zero.
  FREENORM_DEVICE void hold(Accumulator<kColumns>& tile, int columns, bool subtracts_mean) {
    part_ = {.count = static_cast<float>(columns)};
    values_ = pack<Float16>(tile);
    measure(tile, subtracts_mean);
    if (__builtin_expect(__any_sync(kWholeWarp, !part_.is_plain()), 0)) {
      condition(tile, columns, subtracts_mean);
    }
  }

  // Of the lane's own row, within this tile.
  [[nodiscard]] FREENORM_DEVICE Moments moments() const { return part_.moments(); }

  // Gives the moments of the whole of the lane's own row.
  FREENORM_DEVICE void complete(Moments row, float eps) {
    const Correction own = part_.correction(row, eps);
    scale_ = share_in_quad(own.scale);
    shift_ = share_in_quad(own.shift);
  }

  // The normalized strip that starts at `first_group`, a constant.
  [[nodiscard]] FREENORM_DEVICE Strip normalized(int first_group) const {
    Strip strip;
    strip.for_each([&](float2& pair, int group, int half) {
      const Correction correct{scale_.half[half], shift_.half[half]};
      const float2 held = unpack<Float16>(values_.pairs[first_group + group][half]);
      pair = {correct(held.x), correct(held.y)};
    });
    return strip;
  }

 private:
  FREENORM_DEVICE void measure(Accumulator<kColumns>& tile, bool subtracts_mean) {
    PerRow<float> sums{};
    if (subtracts_mean) {
      sums = lane_sums(tile, [](float sum, float value) { return sum + value; });
    }
    part_.sum = own_row_sum(sums);
    part_.squares = own_row_sum(
        lane_sums(tile, [](float sum, float value) { return fmaf(value, value, sum); }));
  }

  // Measures and packs again, around a pivot and at a scale that suit each row. A plain row gets
  // zero and one, and so the same bits whatever its neighbours are.
  FREENORM_DEVICE void condition(Accumulator<kColumns>& tile, int columns, bool subtracts_mean) {
    if (subtracts_mean) {
      part_.pivot = part_.better_pivot();
      subtract_pivots(tile, columns, part_.pivot);
      measure(tile, subtracts_mean);
    }
    scale_rows(tile, power_of_two(part_.exponent()));
    values_ = pack<Float16>(tile);
  }

  PackedFragment<kColumns> values_;
  HeldPart part_;
  PerRow<float> scale_;
  PerRow<float> shift_;
};

}  // namespace freenorm::detail
