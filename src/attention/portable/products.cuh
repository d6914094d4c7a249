// The two products of the portable kernels. A whole warp calls each, for all its sheets of 16 rows.
#pragma once

#include "attention/portable/rows.cuh"
#include "attention/portable/shape.h"
#include "warp/mma.cuh"

namespace freenorm::detail {

// Calls `function(index)` with constant indices.
template <int kCount, class Function>
FREENORM_DEVICE void unrolled(Function function) {
#pragma unroll
  for (int index = 0; index < kCount; ++index) {
    function(index);
  }
}

// Calls `function(first_group)` for the strips of a head, but not for a quarter that is all
// padding. Few branches leave the reads of shared memory room to run ahead of the products.
template <int kSize, class Function>
FREENORM_DEVICE void for_each_head_strip(std::int64_t head_size, Function function) {
  constexpr int kQuarterStrips = kSize / 4 / kWarpRows;
  constexpr int kSureQuarters = kSize == kPortableHeadSizes.front() ? 2 : 3;
  unrolled<4>([&](int quarter) {
    if (quarter < kSureQuarters || quarter * (kSize / 4) < static_cast<int>(head_size)) {
      unrolled<kQuarterStrips>(
          [&](int strip) { function((quarter * kQuarterStrips + strip) * Strip::kGroups); });
    }
  });
}

// Adds `a @ b.T` to the strip of an accumulator that starts at `first_group`.
template <class Element, int kColumns>
FREENORM_DEVICE void mma_strip(Accumulator<kColumns>& total, int first_group, PackedStrip a,
                               PackedStrip b) {
  unrolled<Strip::kGroups>([&](int group) {
    mma<Element>(total.pairs[first_group + group], a, b.pairs[group][0], b.pairs[group][1]);
  });
}

// A warp's own rows lie in shared memory, or if they are one sheet, may stay in registers.
template <int kSize>
FREENORM_DEVICE PackedStrip strip_of(SharedRows<kSize> own, int sheet, int first_group) {
  return own.from(sheet * kWarpRows).read_packed(first_group);
}

template <int kSize>
FREENORM_DEVICE PackedStrip strip_of(const PackedFragment<kSize>& own, int, int first_group) {
  return own.strip(first_group);
}

// scores += own @ other.T
template <class Element, int kSheets, int kStep, int kSize, class Own>
FREENORM_DEVICE void add_scores(Accumulator<kStep> (&scores)[kSheets], const Own& own,
                                SharedRows<kSize> other, std::int64_t head_size) {
  for_each_head_strip<kSize>(head_size, [&](int group) {
    PackedStrip a[kSheets];
    unrolled<kSheets>([&](int sheet) { a[sheet] = strip_of(own, sheet, group); });
    unrolled<kStep / kWarpRows>([&](int strip) {
      const PackedStrip b = other.from(strip * kWarpRows).read_rows(group);
      unrolled<kSheets>([&](int sheet) {
        mma_strip<Element>(scores[sheet], strip * Strip::kGroups, a[sheet], b);
      });
    });
  });
}

// totals += weights @ other
template <class Element, int kSheets, int kStep, int kSize>
FREENORM_DEVICE void add_weighted(Accumulator<kSize> (&totals)[kSheets],
                                  const PackedFragment<kStep> (&weights)[kSheets],
                                  SharedRows<kSize> other, std::int64_t head_size) {
  for_each_head_strip<kSize>(head_size, [&](int group) {
    unrolled<kStep / kWarpRows>([&](int strip) {
      const PackedStrip b = other.from(strip * kWarpRows).read_columns(group);
      unrolled<kSheets>([&](int sheet) {
        mma_strip<Element>(totals[sheet], group, weights[sheet].strip(strip * Strip::kGroups), b);
      });
    });
  });
}

}  // namespace freenorm::detail
