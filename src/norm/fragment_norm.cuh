// The norm's arithmetic over the accumulator layout.
//
// Work that is done once per row goes to alternate lanes, so that a quad does both of its rows at
// once. A lane's "own" row is half `quad_lane() % 2`.
#pragma once

#include "norm/held_part.h"
#include "norm/pivoted_sums.h"
#include "norm/strip_gradient.cuh"
#include "warp/row_dots.cuh"

namespace freenorm::detail {

// Gives every lane of a quad the values for both of its rows. `Floats` is a float, or a struct of
// floats.
template <class Floats>
FREENORM_DEVICE PerRow<Floats> share_in_quad(Floats own) {
  const auto from = [&](int lane) {
    return map_floats(own,
                      [&](float value) { return __shfl_sync(kWholeWarp, value, lane, kQuadSize); });
  };
  return {from(0), from(1)};
}

// Reduces the lane's values in each row with `sum = accumulate(sum, value)`. Four independent
// chains cover the latency of an addition.
template <int kColumns, class Accumulate>
FREENORM_DEVICE PerRow<float> lane_sums(Accumulator<kColumns>& tile, Accumulate accumulate) {
  float2 chains[kHalves] = {};
  tile.for_each([&](float2 pair, int, int half) {
    chains[half] = {accumulate(chains[half].x, pair.x), accumulate(chains[half].y, pair.y)};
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

// The sums of the values and of their squares, for the lane's own row.
template <int kColumns>
FREENORM_DEVICE Sums own_sums(Accumulator<kColumns>& tile, bool subtracts_mean) {
  PerRow<float> sums{};
  if (subtracts_mean) {
    sums = lane_sums(tile, [](float sum, float value) { return sum + value; });
  }
  return {
      own_row_sum(sums),
      own_row_sum(lane_sums(tile, [](float sum, float value) { return fmaf(value, value, sum); }))};
}

// The sums of the values and of their squares for the lane's own row, over the packed strips
// `strip_at(first_group)`.
template <class Element, int kColumns, class StripAt>
FREENORM_DEVICE Sums row_sums(StripAt strip_at, bool subtracts_mean) {
  const auto sum = [&](auto sums, auto add) {
#pragma unroll
    for (int group = 0; group < kColumns / kGroupColumns; group += Strip::kGroups) {
      add(sums, strip_at(group));
    }
    return sums.totals().own();
  };
  Sums sums{.squares = sum(RowDots<Element>{},
                           [](auto& dots, PackedStrip strip) { dots.add(strip, strip); })};
  if (subtracts_mean) {
    sums.values = sum(RowSums<Element>{}, [](auto& total, PackedStrip strip) { total.add(strip); });
  }
  return sums;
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
FREENORM_DEVICE void scale_rows(Accumulator<kColumns>& tile, PerRow<float> scale) {
  tile.for_each([&](float2& pair, int, int half) {
    pair = {pair.x * scale.half[half], pair.y * scale.half[half]};
  });
}

template <int kColumns>
FREENORM_DEVICE void scale_rows(Accumulator<kColumns>& tile, float own_scale) {
  scale_rows(tile, share_in_quad(own_scale));
}

// Called by a whole warp. Calls `use(normalize)`, where `normalize` normalizes a fragment in place.
// One multiply-add is enough for most rows. A large mean is subtracted first.
template <class Use>
FREENORM_DEVICE void with_normalizer(PerRow<RowScaling> rows, Use use) {
  constexpr float kLargeMean = 16;  // In standard deviations. Such a mean costs fp32 four bits.
  PerRow<float> pivots;
  PerRow<Correction> corrections;
#pragma unroll
  for (int half = 0; half < kHalves; ++half) {
    const auto [mean, rstd] = rows.half[half];
    pivots.half[half] = fabsf(mean * rstd) > kLargeMean ? mean : 0;
    corrections.half[half] = {rstd, (pivots.half[half] - mean) * rstd};
  }
  const auto use_with = [&](auto center) {
    use([&](auto& values) {
      values.for_each([&](float2& pair, int, int half) {
        const Correction correct = corrections.half[half];
        pair = {correct(center(pair.x, half)), correct(center(pair.y, half))};
      });
    });
  };
  if (__builtin_expect(__any_sync(kWholeWarp, pivots.half[0] != 0 || pivots.half[1] != 0), 0)) {
    use_with([&](float value, int half) { return value - pivots.half[half]; });
  } else {
    use_with([](float value, int) { return value; });
  }
}

// The lane's share of the sums of each row of the strips `strip_at(first_group)`.
template <int kColumns, class StripAt>
FREENORM_DEVICE PerRow<Sums> lane_sums_of(StripAt strip_at) {
  PerRow<Sums> sums;
#pragma unroll
  for (int group = 0; group < kColumns / kGroupColumns; group += Strip::kGroups) {
    strip_at(group).for_each([&](float2 pair, int, int half) {
      sums.half[half].add(pair.x);
      sums.half[half].add(pair.y);
    });
  }
  return sums;
}

// The moments of the lane's own row, from the result of lane_sums_of. A row with a large mean is
// measured again around a pivot. Any other row gets a pivot of zero, and so the same bits whatever
// its neighbours are.
template <int kColumns, class StripAt>
FREENORM_DEVICE Moments own_moments(PerRow<Sums> around_zero, StripAt strip_at,
                                    bool subtracts_mean) {
  const auto over_quad = [](PerRow<Sums> lane) {
    const auto& [upper, lower] = lane.half;
    return Sums{own_row_sum({upper.values, lower.values}),
                own_row_sum({upper.squares, lower.squares})};
  };
  Sums sums = over_quad(around_zero);
  sums.values = subtracts_mean ? sums.values : 0;
  const float pivot = subtracts_mean ? pivot_for(sums, kColumns) : 0;
  if (__builtin_expect(__any_sync(kWholeWarp, pivot != 0), 0)) {
    const PerRow<float> pivots = share_in_quad(pivot);
    sums = over_quad(
        lane_sums_of<kColumns>([&](int group) { return centered(strip_at(group), pivots); }));
  }
  return moments_around(pivot, kColumns, sums.values, sums.squares);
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

  // The moments of the lane's own row, within this tile.
  [[nodiscard]] FREENORM_DEVICE Moments moments() const { return part_.moments(); }

  // Takes the moments of the whole of the lane's own row, which `normalized` then applies.
  FREENORM_DEVICE void complete(Moments row, float eps) {
    const Correction own = part_.correction(row, eps);
    scale_ = share_in_quad(own.scale);
    shift_ = share_in_quad(own.shift);
  }

  // The normalized strip that starts at `first_group`, a constant.
  [[nodiscard]] FREENORM_DEVICE Strip normalized(int first_group) const {
    Strip strip = unpack<Float16>(values_.strip(first_group));
    normalize(strip);
    return strip;
  }

  // Normalizes values that have not been rounded: any part of the tile as `hold` left it.
  template <int kWidth>
  FREENORM_DEVICE void normalize(Accumulator<kWidth>& values) const {
    values.for_each([&](float2& pair, int, int half) {
      const Correction correct{scale_.half[half], shift_.half[half]};
      pair = {correct(pair.x), correct(pair.y)};
    });
  }

 private:
  FREENORM_DEVICE void measure(Accumulator<kColumns>& tile, bool subtracts_mean) {
    const Sums sums = own_sums(tile, subtracts_mean);
    part_.sum = sums.values;
    part_.squares = sums.squares;
  }

  // Measures and packs again, around a pivot and at a scale that suit each row. A plain row gets a
  // pivot of zero and a scale of one, and so the same bits whatever its neighbours are.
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
