// The sizes that the short-KV attention kernels are made for.
#pragma once

#include "attention/tiles.h"
#include "freenorm/views.h"

namespace freenorm::detail {

inline constexpr int kHeadSize = 128;
inline constexpr int kMaxHeads = 16;

// The forward kernel takes one KV block. The backward kernel takes a few, one after another, and
// rounds each one's part of the gradient of q. In fp16, a part might overflow where the sum does
// not.
constexpr int most_backward_kv_blocks(DType dtype) { return dtype == DType::kBFloat16 ? 3 : 1; }

inline constexpr int kHeadBoxes = HeadShape<kHeadSize>::kBoxes;
inline constexpr int kTileBytes = HeadShape<kHeadSize>::kTileBytes;
inline constexpr int kKeysBytes = HeadShape<kHeadSize>::kKvBlockBytes;

// Room for the partial sums of sequences that are split among stretches. See KeyGradient.
inline constexpr int kKeyPartsPerHead = 2;

FREENORM_HOST_DEVICE constexpr int key_part_elements(std::int64_t keys) {
  return round_up(static_cast<int>(keys), kKvBlockKeys) * kHeadSize;
}

// The warpgroups of a CTA that compute, and the rows that they have between them.
inline constexpr int kShortWarpGroups = 3;
inline constexpr int kShortWarps = kShortWarpGroups * kWarpsPerGroup;
inline constexpr int kShortRows = kShortWarpGroups * kWarpGroupRows;

}  // namespace freenorm::detail
