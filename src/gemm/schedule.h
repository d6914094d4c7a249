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

// A CTA takes every `wave.column`th tile of a row of tiles, and then moves down by `wave.row`.
struct Assignment {
  TileIndex first;
  TileIndex wave;
  int column_tiles;
  int tiles;

  [[nodiscard]] FREENORM_HOST_DEVICE bool ends_row(TileIndex tile) const {
    return tile.column + wave.column >= column_tiles;
  }

  [[nodiscard]] FREENORM_HOST_DEVICE bool keeps_column() const { return ends_row(first); }

  // An iteration counts the waves down and across from the CTA's first tile.
  [[nodiscard]] FREENORM_HOST_DEVICE TileIndex at(TileIndex iteration) const {
    return {first.row + iteration.row * wave.row, first.column + iteration.column * wave.column};
  }

  [[nodiscard]] FREENORM_HOST_DEVICE TileIndex after(TileIndex iteration) const {
    return ends_row(at(iteration)) ? TileIndex{iteration.row + 1, 0}
                                   : TileIndex{iteration.row, iteration.column + 1};
  }
};

// The grid covers a rectangle of tiles, the wave, which moves across the output and then down. So
// the CTAs that share a row reach it together, and read its x while that is in L2. The row exchange
// needs a wave as wide as the output, in which a CTA keeps one column throughout.
struct TileSchedule {
  int row_tiles;
  int column_tiles;
  int wave_height;  // In tiles; a multiple of stack_height().
  int wave_width;   // In tiles; the whole output, if the clusters lie along the columns.
  int cluster_size;
  ClusterAxis cluster_axis;

  [[nodiscard]] FREENORM_HOST_DEVICE int stack_height() const {
    return cluster_axis == ClusterAxis::kRows ? cluster_size : 1;
  }

  [[nodiscard]] FREENORM_HOST_DEVICE int ctas() const { return wave_height * wave_width; }

  // A cluster shares its stages, so all its CTAs get the same number of tiles. A tile that lies
  // below the last row loads zeros and stores nothing.
  [[nodiscard]] FREENORM_HOST_DEVICE Assignment assignment(int cta) const {
    const int stack = cta / stack_height();
    const int top = stack / wave_width * stack_height();
    const int left = stack % wave_width;
    return {.first = {top + cta % stack_height(), left},
            .wave = {wave_height, wave_width},
            .column_tiles = column_tiles,
            .tiles =
                ceil_div(row_tiles - top, wave_height) * ceil_div(column_tiles - left, wave_width)};
  }
};

}  // namespace freenorm::detail
