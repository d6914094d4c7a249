// Where a GEMM stores its rows' statistics.
#pragma once

namespace freenorm::detail {

struct RowStatisticsParams {
  // `mean` and `rstd` are each null when not wanted.
  float* mean;
  float* rstd;
  int rows;  // Zero if neither is wanted.
};

}  // namespace freenorm::detail
