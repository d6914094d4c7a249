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

// The warpgroups of a CTA that compute, and the rows that they have between them.
inline constexpr int kAttentionGroups = 3;
inline constexpr int kAttentionWarps = kAttentionGroups * kWarpsPerGroup;
inline constexpr int kAttentionRows = kAttentionGroups * kWarpGroupRows;

// In one round of the exchange, the forward kernel sends a message for each of a row's two norms.
inline constexpr int kForwardMessages = 2;
inline constexpr int kAttentionMailboxRows = kForwardMessages * kAttentionRows;

}  // namespace freenorm::detail
