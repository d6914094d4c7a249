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

struct TileIndex {
  int row;
  int column;
};

// A CTA takes every `band.column`th tile of a row of tiles, and then moves down by `band.row`.
struct Assignment {
  TileIndex first;
  TileIndex band;
  int column_tiles;
  int tiles;

  [[nodiscard]] FREENORM_HOST_DEVICE bool ends_row(TileIndex tile) const {
    return tile.column + band.column >= column_tiles;
  }

  [[nodiscard]] FREENORM_HOST_DEVICE bool keeps_column() const { return ends_row(first); }

  // A `step` counts the bands down and across from the first tile.
  [[nodiscard]] FREENORM_HOST_DEVICE TileIndex at(TileIndex step) const {
    return {first.row + step.row * band.row, first.column + step.column * band.column};
  }

  [[nodiscard]] FREENORM_HOST_DEVICE TileIndex after(TileIndex step) const {
    return ends_row(at(step)) ? TileIndex{step.row + 1, 0} : TileIndex{step.row, step.column + 1};
  }
};

// The grid covers a band of tiles, which moves across the output and then down. So the CTAs that
// share a row reach it together, and read its x while that is in L2. The row exchange needs a band
// as wide as the output, in which a CTA keeps one column for life.
struct TileSchedule {
  int row_tiles;
  int column_tiles;
  int band_height;  // In tiles; a multiple of stack_height().
  int band_width;   // In tiles; all of them, if the clusters lie along the columns.
  int cluster_size;
  ClusterAxis cluster_axis;

  [[nodiscard]] FREENORM_HOST_DEVICE int stack_height() const {
    return cluster_axis == ClusterAxis::kRows ? cluster_size : 1;
  }

  [[nodiscard]] FREENORM_HOST_DEVICE int ctas() const { return band_height * band_width; }

  // A cluster shares its stages, so all its CTAs get the same number of tiles. A tile that lies
  // below the last row loads zeros and stores nothing.
  [[nodiscard]] FREENORM_HOST_DEVICE Assignment assignment(int cta) const {
    const int stack = cta / stack_height();
    const int top = stack / band_width * stack_height();
    const int left = stack % band_width;
    return {.first = {top + cta % stack_height(), left},
            .band = {band_height, band_width},
            .column_tiles = column_tiles,
            .tiles =
                ceil_div(row_tiles - top, band_height) * ceil_div(column_tiles - left, band_width)};
  }
};

}  // namespace freenorm::detail
