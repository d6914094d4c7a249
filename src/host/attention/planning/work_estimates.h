// What the planners assume of the work in a call, since they cannot read its offsets.
#pragma once

#include <algorithm>

#include "attention/work_tile_list.h"
#include "freenorm/attention.h"

namespace freenorm::detail {

// The tiles of `tile_rows` that have any rows.
inline std::int64_t busy_tiles(const WorkTileList& list, int tile_rows) {
  const Sequences& own = list.sequences;
  const std::int64_t tiles = ceil_div(own.rows, tile_rows);
  const std::int64_t sequences = std::min(own.count, own.rows);
  return list.heads *
         (own.is_varlen() ? std::max(tiles + sequences / 2, sequences) : own.count * tiles);
}

// The rows of the other side that a work tile sees, on average and in one head.
inline double rows_seen(const Sequences& other, Window window) {
  const double rows = other.is_varlen() ? 1.0 * other.rows / std::max(other.count, 1) : other.rows;
  const bool is_bounded = window.left != Window::kUnbounded && window.right != Window::kUnbounded;
  return is_bounded ? std::min(rows, static_cast<double>(window.left) +
                                         static_cast<double>(window.right) + kWorkTileRows)
                    : rows;
}

}  // namespace freenorm::detail
