// The sizes that the long-KV attention kernels are made for.
#pragma once

#include <array>
#include <cstdint>

#include "attention/tiles.h"

namespace freenorm::detail {

inline constexpr int kSmallHead = kBoxColumns;
inline constexpr int kLargeHead = 2 * kBoxColumns;
// The head sizes that the kernels are compiled for. A narrower head runs on the next of them: TMA
// fills its other columns with zeros, and the stores leave them out.
inline constexpr std::array kHeadSizes{kSmallHead, kLargeHead};
inline constexpr int kHeadSizeMultiple = 8;  // TMA needs strides of 16 bytes.

constexpr int padded_head_size(std::int64_t size) {
  return size <= kSmallHead ? kSmallHead : kLargeHead;
}

// There are two consumer warpgroups. Each has a tile of queries going forward, and half of a KV
// block going backward.
inline constexpr int kLongWarpGroups = 2;
inline constexpr int kLongConsumerWarps = kLongWarpGroups * kWarpsPerGroup;
inline constexpr int kWorkTileRows = kLongWarpGroups * kWarpGroupRows;
static_assert(kWorkTileRows == kKvBlockKeys);

// The third warpgroup has the producers.
inline constexpr int kLongThreads = (kLongWarpGroups + 1) * kWarpGroupSize;
inline constexpr int kLongConsumerRegisters = 232;
inline constexpr int kLongProducerRegisters = 40;
static_assert(kLongWarpGroups * kLongConsumerRegisters + kLongProducerRegisters <=
              (kLongWarpGroups + 1) * registers_at_launch(kLongThreads));

// The limit on a sequence's length, so that a position plus the side of a window fits in 32 bits.
inline constexpr int kMaxLength = (1 << 30) - (1 << 20);

// The sums for the gradient of n start with this many spare rows. A tile may begin before its
// sequence, and a store cannot begin before its tensor.
inline constexpr int kSpareRows = kTileRows;

}  // namespace freenorm::detail
