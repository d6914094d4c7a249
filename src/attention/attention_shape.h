// The sizes that the short-KV attention kernels are made for.
#pragma once

#include "hopper/geometry.h"

namespace freenorm::detail {

inline constexpr int kHeadSize = 128;
inline constexpr int kMaxKeys = 128;
inline constexpr int kMaxHeads = 16;

// A row of one head is cut into this many boxes, and so are the keys.
inline constexpr int kHeadBoxes = kHeadSize / kBoxEdge;
inline constexpr int kKeyBoxes = kMaxKeys / kBoxEdge;

inline constexpr int kTileBytes = kHeadBoxes * kBoxBytes;
inline constexpr int kKeysBytes = kKeyBoxes * kTileBytes;  // Of K or of V.

// For the sums over sequences that teams share. See KeyGradient.
inline constexpr int kKeyPartsPerCta = 2;
inline constexpr int kKeyPartElements = kMaxKeys * kHeadSize;

// The warpgroups of a CTA that compute. Each has a row of the mailbox for each of a tile's.
inline constexpr int kAttentionGroups = 3;
inline constexpr int kAttentionWarps = kAttentionGroups * kWarpsPerGroup;
inline constexpr int kAttentionMailboxRows = kAttentionGroups * kWarpGroupRows;

}  // namespace freenorm::detail
