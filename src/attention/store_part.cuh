// How a split leaves a warp's 16 rows among the parts. A whole warp calls each function.
#pragma once

#include "attention/splits.h"
#include "attention/work_tile_list.h"
#include "device/store_if.cuh"
#include "warp/fragment.cuh"

namespace freenorm::detail {

template <int kSize>
FREENORM_DEVICE void store_part(const SplitParts& parts, int split, const RowRun& run,
                                const Accumulator<kSize>& rows) {
#pragma unroll
  for (int half = 0; half < kHalves; ++half) {
    const int row = fragment_row(half);
    const std::uint64_t first =
        __cvta_generic_to_global(parts.row(split, run.token(row), run.head) + fragment_column(0));
#pragma unroll
    for (int group = 0; group < rows.kGroups; ++group) {
      store_if(run.has(row) && group * kGroupColumns < parts.head_size,
               first + group * kGroupColumns * sizeof(float), rows.pairs[group][half]);
    }
  }
}

// Takes the total of the lane's own row.
FREENORM_DEVICE void store_total(const SplitParts& parts, int split, const RowRun& run,
                                 SoftmaxTotal own) {
  if (quad_lane() < kHalves && run.has(own_row())) {
    parts.total(split, run.token(own_row()), run.head) = own;
  }
}

}  // namespace freenorm::detail
