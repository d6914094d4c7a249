// A warp's part in the decode kernel's work.
#pragma once

#include "decode/decode_shape.h"
#include "hopper/wait.cuh"
#include "warp/fragment.cuh"

namespace freenorm::detail {

// The CTA's slice of K, as one warpgroup or its producer sees it.
struct Slice {
  int first_column;  // The slice's first column of x.
  int k_blocks;
  int warpgroup;

  // Calls `function(k_block)` for the warpgroup's K-blocks, counted within the slice.
  template <class Function>
  FREENORM_DEVICE void for_each_k_block(Function function) const {
#pragma unroll 1
    for (int k_block = warpgroup; k_block < k_blocks; k_block += DecodeShape::kWarpGroups) {
      function(k_block);
    }
  }

  [[nodiscard]] FREENORM_DEVICE int column_of(int k_block) const {
    return first_column + k_block * kBlockK;
  }
  [[nodiscard]] FREENORM_DEVICE bool is_first(int k_block) const { return k_block == warpgroup; }
};

// All consumers arrive and wait.
FREENORM_DEVICE void sync_consumers() {
  cutlass::arch::NamedBarrier::sync(DecodeShape::kConsumerWarps * kWarpSize, 0);
}

// Which 16 rows a consumer warp has. Warps that share a scheduler get different rows. Otherwise,
// with few rows, one scheduler would do all the work.
FREENORM_DEVICE int row_warp_of(int warp) {
  return (warp + warp / kWarpsPerGroup) % kWarpsPerGroup;
}

}  // namespace freenorm::detail
