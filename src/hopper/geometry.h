// The sizes that Hopper's tensor cores and copy engine impose.
#pragma once

#include "device/portable.h"

namespace freenorm::detail {

inline constexpr int kWarpsPerGroup = 4;
inline constexpr int kWarpGroupSize = kWarpsPerGroup * kWarpSize;

// A wgmma multiplies 64 rows, of which each warp accumulates 16.
inline constexpr int kWarpGroupRows = 64;
inline constexpr int kWarpRows = kWarpGroupRows / kWarpsPerGroup;

// Every tile in shared memory is made of 128-byte lines, swizzled in groups of eight.
inline constexpr int kLineBytes = 128;
inline constexpr int kSwizzleLines = 8;
inline constexpr int kSwizzleBytes = kSwizzleLines * kLineBytes;

// An operand travels in square boxes: 64 lines of 64 16-bit elements.
inline constexpr int kBoxEdge = 64;
inline constexpr int kBoxBytes = kBoxEdge * kLineBytes;

// An accumulator travels in panels: one line for each of a warp's rows.
inline constexpr int kPanelBytes = kWarpRows * kLineBytes;

// See Panel::write_interleaved.
inline constexpr int kInterleavedRows = kSwizzleLines / 2;

inline constexpr int kMaxClusterSize = 16;  // Not every device has room for one this large.
inline constexpr int kMaxSharedBytes = 227 * 1024;

// A launch divides an SM's 64K registers evenly. Warpgroups may then pass them to each other.
inline constexpr int kRegisterGranule = 8;

constexpr int registers_at_launch(int threads) {
  return 65536 / threads / kRegisterGranule * kRegisterGranule;
}

}  // namespace freenorm::detail
