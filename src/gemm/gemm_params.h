// What the loader and the mainloop need to know of `x @ weight.T`.
#pragma once

#include <cuda.h>

#include "device/linear_table.h"
#include "gemm/interleave.h"
#include "gemm/schedule.h"
#include "gemm/tile_shape.h"

namespace freenorm::detail {

// An operand that a cluster shares is cut into equal runs of lines, and each of the cluster's first
// `loaders` CTAs sends one run to all.
struct OperandSplit {
  int lines;  // The lines of one run, which is the box of the operand's tensor map.
  int loaders;
  bool is_shared;
};

struct GemmParams {
  CUtensorMap x[kMaxLinears];        // Only x[0] is used, unless the epilogue sums the linears.
  CUtensorMap weights[kMaxLinears];  // Mapped as stored: all [N, K], or all [K, N] if transposed.
  OperandSplit x_split;
  OperandSplit weight_split;
  // Counts the linears' columns of tiles or, if they are summed, their K-blocks.
  LinearTable linears;
  TileSchedule schedule;
  WorkQueues queues;
  Interleave interleave;
  int k_blocks;  // The K-blocks of one tile.
  // The K-blocks of x that each CTA brings into L2 before the previous kernel has finished.
  int warm_k_blocks;
  bool weight_transposed;
  // There are two linears, and each has half of every tile, at the same columns.
  bool pairs_linears;
};

}  // namespace freenorm::detail
