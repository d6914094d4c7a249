// The units in which all attention kernels move one head: tiles of queries, and KV blocks.
#pragma once

#include "hopper/geometry.h"

namespace freenorm::detail {

inline constexpr int kTileRows = kWarpGroupRows;
inline constexpr int kKvBlockKeys = 128;
inline constexpr int kKeyBoxes = kKvBlockKeys / kBoxRows;
static_assert(kTileRows == kBoxRows && kKvBlockKeys % kBoxRows == 0);

template <int kSize>
struct HeadShape {
  static_assert(kSize > 0 && kSize % kBoxColumns == 0, "A head must be whole boxes.");

  static constexpr int kBoxes = kSize / kBoxColumns;  // The boxes across a row.
  static constexpr int kTileBytes = kBoxes * kBoxBytes;
  static constexpr int kKvBlockBytes = kKeyBoxes * kTileBytes;  // K or V alone.
};

// In one round of the exchange, a forward kernel sends a message for each of a row's two norms.
inline constexpr int kForwardMessages = 2;

}  // namespace freenorm::detail
