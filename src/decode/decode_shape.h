// How the decode kernel divides its work, and a CTA's shared memory.
#pragma once

#include <algorithm>
#include <cstdint>

#include "hopper/geometry.h"

namespace freenorm::detail {

enum class DecodeNorm : std::uint8_t {
  kNone,
  kScalesProduct,  // x takes the gain, and its rstd scales the product.
  kMeasuresFirst,  // x is measured before it is multiplied.
};

// A cluster computes one tile: all the rows, by `columns`. Its CTAs each take a slice of K, and a
// CTA's consumer warpgroups take the slice's K-blocks in turn.
struct DecodeShape {
  static constexpr int kMaxRows = kWarpGroupRows;
  static constexpr int kMaxColumns = 2 * kBoxRows;
  static constexpr int kColumnMultiple = 16;
  static constexpr int kWarpGroups = 3;
  static constexpr int kConsumerWarps = kWarpGroups * kWarpsPerGroup;
  // The last warpgroup has a producer warp for each consumer warpgroup, and a helper warp.
  static constexpr int kThreads = (kWarpGroups + 1) * kWarpGroupSize;
  static constexpr int kMaxSplits = 8;
  static constexpr int kMaxStages = 8;
  // The control area holds the barriers, the row statistics and the column terms.
  static constexpr int kControlBytes = 5 * kSwizzleBytes;
  // The gain and the bias are loaded in runs of this many K-blocks.
  static constexpr int kAffineKBlocks = 8;

  static constexpr int kPartialStripBytes =
      kWarpGroupSize * 10 * int{sizeof(float)};  // See SplitSum.

  int rows;
  // For each linear in the tile, a multiple of kColumnMultiple, or of kBoxColumns for a transposed
  // weight.
  int columns;
  int k_blocks;  // The K-blocks in all of K.
  int splits;    // The CTAs that split K. At most `k_blocks`.
  // Each warpgroup has one pipeline for x and one for the weights, with this many stages each: at
  // least two.
  int stages;
  DecodeNorm norm;

  [[nodiscard]] FREENORM_HOST_DEVICE bool measures_first() const {
    return norm == DecodeNorm::kMeasuresFirst;
  }

  [[nodiscard]] FREENORM_HOST_DEVICE int first_k_block(int rank) const {
    return rank * k_blocks / splits;
  }
  [[nodiscard]] int slice_k_blocks() const { return ceil_div(k_blocks, splits); }

  // After the control area come the weights' pipelines, those of x, and the affine. A box of
  // weights ends with the last column and one of x soon after the last row, so reads run on into
  // what follows. That spoils only outputs that do not exist.
  [[nodiscard]] FREENORM_HOST_DEVICE int weight_box_bytes() const { return columns * kLineBytes; }
  [[nodiscard]] FREENORM_HOST_DEVICE int x_box_rows() const {
    return round_up(rows, kSwizzleLines);
  }
  [[nodiscard]] FREENORM_HOST_DEVICE int x_box_bytes() const { return x_box_rows() * kLineBytes; }
  [[nodiscard]] FREENORM_HOST_DEVICE int x_offset() const {
    return kWarpGroups * stages * weight_box_bytes();
  }
  [[nodiscard]] FREENORM_HOST_DEVICE int affine_offset() const {
    return x_offset() + kWarpGroups * stages * x_box_bytes();
  }

  // At the end, each warpgroup's partial products take the place of the pipelines and the affine.
  [[nodiscard]] int shared_bytes() const {
    constexpr int kFloat = sizeof(float);
    // With no norm, one run is left for the reads that go past the last box of x.
    const int affine_k_blocks = norm == DecodeNorm::kNone ? 1 : slice_k_blocks();
    const int affine = 2 * round_up(affine_k_blocks, kAffineKBlocks) * kBlockK * kFloat;
    const int partials = kWarpGroups * (columns / kColumnMultiple) * kPartialStripBytes;
    return kControlBytes + std::max(affine_offset() + affine, partials);
  }
};

}  // namespace freenorm::detail
