// The sizes that the short-KV attention kernels are made for.
#pragma once

#include "attention/tiles.h"

namespace freenorm::detail {

inline constexpr int kHeadSize = 128;
inline constexpr int kMaxKeys = kKvBlockKeys;
inline constexpr int kMaxHeads = 16;

inline constexpr int kHeadBoxes = HeadShape<kHeadSize>::kBoxes;
inline constexpr int kTileBytes = HeadShape<kHeadSize>::kTileBytes;
inline constexpr int kKeysBytes = HeadShape<kHeadSize>::kKvBlockBytes;

// Room for the partial sums of sequences that are split among stretches. See KeyGradient.
inline constexpr int kKeyPartsPerHead = 2;
inline constexpr int kKeyPartElements = kMaxKeys * kHeadSize;

// The warpgroups of a CTA that compute, and the rows that they have between them.
inline constexpr int kShortWarpGroups = 3;
inline constexpr int kShortWarps = kShortWarpGroups * kWarpsPerGroup;
inline constexpr int kShortRows = kShortWarpGroups * kWarpGroupRows;

}  // namespace freenorm::detail
