// Which tiles a CTA computes.
#pragma once

#include <cstdint>

#include "device/portable.h"

namespace freenorm::detail {

// How the CTAs of a cluster lie in the output. They load the operand that they share only once.
enum class ClusterAxis : std::uint8_t {
  kRows,     // One above the other, sharing the weights.
  kColumns,  // Side by side, sharing x.
};

// A CTA keeps one column of tiles for life, and walks down it.
struct Assignment {
  int column_tile;
  int first_row_tile;
  int row_tile_stride;
  int tiles;
};

// The grid covers a band of whole rows, which moves down the output. So the CTAs that share a row
// reach it together, as the row exchange needs, and read its x while that is in L2.
struct TileSchedule {
  int row_tiles;
  int column_tiles;
  int band_height;  // In tiles; a multiple of stack_height().
  int cluster_size;
  ClusterAxis cluster_axis;

  [[nodiscard]] FREENORM_HOST_DEVICE int stack_height() const {
    return cluster_axis == ClusterAxis::kRows ? cluster_size : 1;
  }

  [[nodiscard]] FREENORM_HOST_DEVICE int ctas() const { return band_height * column_tiles; }

  // A cluster shares its stages, so all its CTAs get the same number of tiles. A tile that lies
  // below the last row loads zeros and stores nothing.
  [[nodiscard]] FREENORM_HOST_DEVICE Assignment assignment(int cta) const {
    const int stack = cta / stack_height();
    const int top = stack / column_tiles * stack_height();
    return {.column_tile = stack % column_tiles,
            .first_row_tile = top + cta % stack_height(),
            .row_tile_stride = band_height,
            .tiles = ceil_div(row_tiles - top, band_height)};
  }
};

}  // namespace freenorm::detail
