// Stores the statistics of a warp's rows, for a backward pass.
#pragma once

#include "gemm/epilogue_ops/row_statistics_params.h"
#include "hopper/tma.cuh"
#include "norm/moments.h"
#include "warp/fragment.cuh"

namespace freenorm::detail {

// Takes the moments of the lane's own row. Both of a row's lanes store, as a predicate for one
// would cost a register that is not there. Only a row's first tile does so.
FREENORM_DEVICE void store_statistics(const RowStatisticsParams& params, TileCoord coord,
                                      Moments row, float eps) {
  if (params.rows > 0 && coord.column == 0) {
    const int index = coord.row + own_row();
    if (params.mean != nullptr && index < params.rows) {
      params.mean[index] = row.mean;
    }
    if (params.rstd != nullptr && index < params.rows) {
      params.rstd[index] = rstd(row, eps);
    }
  }
}

}  // namespace freenorm::detail
