// The sizes that Hopper's tensor cores and TMA impose.
#pragma once

#include "device/portable.h"

namespace freenorm::detail {

inline constexpr int kWarpsPerGroup = 4;
inline constexpr int kWarpGroupSize = kWarpsPerGroup * kWarpSize;

inline constexpr int kWarpGroupRows = kWarpsPerGroup * kWarpRows;  // Those of a wgmma.

// Every tile in shared memory is made of 128-byte lines, swizzled in groups of eight.
inline constexpr int kLineBytes = 128;
inline constexpr int kSwizzleLines = 8;
inline constexpr int kSwizzleBytes = kSwizzleLines * kLineBytes;

// The size of one element of a wgmma operand: bf16 or fp16.
inline constexpr int kOperandBytes = 2;

// TMA moves an operand in boxes. Each row of a box is one line.
inline constexpr int kBoxRows = 64;
inline constexpr int kBoxColumns = kLineBytes / kOperandBytes;
inline constexpr int kBoxBytes = kBoxRows * kLineBytes;

// A K-block is the part of K that one K-major box holds, and one batch of wgmma multiplies.
inline constexpr int kBlockK = kBoxColumns;
static_assert(kBlockK == kBoxRows, "An MN-major box must hold one K-block too.");
static_assert(kBoxRows == kWarpGroupRows, "A warpgroup multiplies one box of the first operand.");

// An accumulator travels in panels: one line for each of a warp's rows. A panel of 16-bit results
// has kPanelColumns, and a panel of fp32 results half as many.
inline constexpr int kPanelColumns = kLineBytes / 2;
inline constexpr int kPanelBytes = kWarpRows * kLineBytes;

// See Panel::write_interleaved.
inline constexpr int kInterleavedRows = kSwizzleLines / 2;

inline constexpr int kMaxClusterSize = 16;  // Not every device has room for one this large.
inline constexpr int kPortableClusterSize = 8;
inline constexpr int kMaxSharedBytes = 227 * 1024;

// A launch divides an SM's 64K registers evenly. Warpgroups may then pass them to each other.
inline constexpr int kRegisterGranule = 8;

constexpr int registers_at_launch(int threads) {
  return 65536 / threads / kRegisterGranule * kRegisterGranule;
}

}  // namespace freenorm::detail
