// The order in which the GEMM's epilogue takes a head's columns, and finds their angles.
//
// The epilogue works on units of 32 columns. Registers cannot be indexed, so it first swaps groups
// of eight columns until each pair lies within a unit, 16 columns apart. One copy of the arithmetic
// then serves every size of rotation. Interleaved pairs need no swap.
#pragma once

#include <bit>
#include <cstddef>

#include "heads/head_params.h"
#include "hopper/geometry.h"

namespace freenorm::detail {

inline constexpr int kUnitColumns = 32;

// A lane's angles for one row of a unit: four pairs of a cosine and a sine, in fp16.
inline constexpr int kLaneAngles = 4;
inline constexpr int kLaneAngleBytes = kLaneAngles * 4;
// The entries of that size for a unit of a warp's 16 rows. They are [half of the rows][lane].
inline constexpr int kUnitAngleEntries = 2 * kWarpSize;

inline constexpr int kSwapColumns = 8;
inline constexpr int kUnswappedDistance = kUnitColumns / 2 / kSwapColumns;

// Whether the epilogue can take these heads, in a tile that is at least as wide as one.
constexpr bool suits_tiles(const HeadLayout& layout) {
  const auto rotary_size = static_cast<unsigned>(layout.rotary_size);
  const bool reaches_pairs = layout.is_interleaved || rotary_size == 0 ||
                             (std::has_single_bit(rotary_size) && rotary_size >= 2 * kSwapColumns);
  return (layout.size == 64 || layout.size == 128 || layout.size == 256) && reaches_pairs;
}

// How many groups apart the two columns of a pair lie. It is kUnswappedDistance if they need no
// swap.
FREENORM_HOST_DEVICE constexpr int pair_distance(const HeadLayout& layout) {
  return layout.is_interleaved || layout.rotary_size == 0 ? kUnswappedDistance
                                                          : layout.rotary_size / 2 / kSwapColumns;
}

// The group that `group` changes places with: two bits of its index are exchanged.
FREENORM_HOST_DEVICE constexpr int swapped_group(int group, int distance) {
  const bool differ = ((group & distance) == 0) != ((group & kUnswappedDistance) == 0);
  return differ ? group ^ distance ^ kUnswappedDistance : group;
}

// The column of the head that lies at `place` after the swap.
FREENORM_HOST_DEVICE constexpr int swapped_column(const HeadLayout& layout, int place) {
  return swapped_group(place / kSwapColumns, pair_distance(layout)) * kSwapColumns +
         place % kSwapColumns;
}

// After the swap, the rotated columns are in a head's first units.
FREENORM_HOST_DEVICE constexpr int rotary_units(const HeadLayout& layout) {
  return ceil_div(layout.rotary_size, kUnitColumns);
}

// The column of the tables for one of a lane's angles in a unit, or -1 if its pair is not rotated.
// `quad_lane` has columns `2 * quad_lane` and the next of each group. Interleaved, angle i is for
// group i. Otherwise it is for the lane's column i % 2 of the groups i / 2 and i / 2 + 2.
FREENORM_HOST_DEVICE constexpr int angle_column(const HeadLayout& layout, int unit, int quad_lane,
                                                int angle) {
  const int first = unit * kUnitColumns + 2 * quad_lane;
  const int column = layout.is_interleaved
                         ? (first + angle * kSwapColumns) / 2
                         : swapped_column(layout, first + angle / 2 * kSwapColumns + angle % 2);
  return column < layout.rotary_size / 2 ? column : -1;
}

// How many blocks of 16 rows need angles of their own. Block i takes those of block i modulo that.
constexpr int angle_blocks(std::int64_t rows, std::int64_t period) {
  const bool repeats = 0 < period && period < rows && period % kWarpRows == 0;
  return static_cast<int>(ceil_div<std::int64_t>(repeats ? period : rows, kWarpRows));
}

constexpr std::int64_t angle_bytes(const HeadLayout& layout, std::int64_t blocks) {
  return blocks * rotary_units(layout) * kUnitAngleEntries * kLaneAngleBytes;
}

}  // namespace freenorm::detail
