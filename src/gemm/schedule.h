// Which tiles a GEMM queues for each CTA.
#pragma once

#include <cstdint>

#include "scheduler/work_queues.h"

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

// A CTA's queue has every `wave.column`th tile of a row of tiles, and then moves down by
// `wave.row`.
struct Assignment {
  TileIndex first;
  TileIndex wave;
  int across;  // The CTA's tiles in one row of tiles.
  int tiles;

  [[nodiscard]] FREENORM_HOST_DEVICE TileIndex at(int index) const {
    return {first.row + index / across * wave.row, first.column + index % across * wave.column};
  }
};

// A CTA knows of at most this many tiles at a time.
inline constexpr int kMostUnitTiles = 8;

// The grid covers a rectangle of tiles, the wave, which moves across the output and then down. So
// the CTAs that share a row reach it together, and read its x while that is in L2. The row exchange
// needs a wave as wide as the output, in which a CTA keeps one column throughout.
//
// That is what happens while all CTAs keep up. Those that run out of tiles take over the rest.
struct TileSchedule {
  int row_tiles;
  int column_tiles;
  int wave_height;  // In tiles; a multiple of stack_height().
  int wave_width;   // In tiles; the whole output, if the clusters lie along the columns.
  int cluster_size;
  ClusterAxis cluster_axis;
  bool shares_rows = false;  // The CTAs across the wave are a peer group. If not, a cluster is.
  int unit_tiles = 1;        // How many tiles a CTA claims at a time.

  [[nodiscard]] FREENORM_HOST_DEVICE int stack_height() const {
    return cluster_axis == ClusterAxis::kRows ? cluster_size : 1;
  }

  [[nodiscard]] FREENORM_HOST_DEVICE int ctas() const { return wave_height * wave_width; }

  [[nodiscard]] FREENORM_HOST_DEVICE int group_size() const {
    return shares_rows ? wave_width * stack_height() : cluster_size;
  }

  [[nodiscard]] WorkQueues queues() const {
    return {.groups = ctas() / group_size(),
            .group_size = group_size(),
            .cluster_size = cluster_size,
            .has_claims = units(0) > 1};
  }

  // The length of a queue. The first is the longest.
  [[nodiscard]] FREENORM_HOST_DEVICE int units(int queue) const {
    return ceil_div(assignment(queue * group_size()).tiles, unit_tiles);
  }

  // The tiles of a queue that fall to the CTA in `seat`.
  [[nodiscard]] FREENORM_HOST_DEVICE Assignment share_of(int queue, int seat) const {
    return assignment(queue * group_size() + seat % group_size());
  }

  // A cluster shares its stages, so all its CTAs get the same number of tiles. A tile that lies
  // below the last row loads zeros and stores nothing.
  [[nodiscard]] FREENORM_HOST_DEVICE Assignment assignment(int seat) const {
    const int stack = seat / stack_height();
    const int top = stack / wave_width * stack_height();
    const int left = stack % wave_width;
    const int across = ceil_div(column_tiles - left, wave_width);
    return {.first = {top + seat % stack_height(), left},
            .wave = {wave_height, wave_width},
            .across = across,
            .tiles = ceil_div(row_tiles - top, wave_height) * across};
  }
};

}  // namespace freenorm::detail
