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
  int lines;  // Of a run, which is the box of the operand's tensor map.
  int loaders;
  bool is_shared;
};

struct GemmParams {
  CUtensorMap x[kMaxLinears];        // Only the first, unless the epilogue sums the linears.
  CUtensorMap weights[kMaxLinears];  // As stored: all [N, K], or all [K, N] if transposed.
  OperandSplit x_split;
  OperandSplit weight_split;
  LinearTable linears;  // Their columns of tiles or, if they are summed, their blocks.
  TileSchedule schedule;
  Interleave interleave;
  int k_blocks;       // Of kBlockK each.
  int warm_k_blocks;  // Of x, which each CTA brings into L2 before the previous kernel has
                      // finished.
  bool weight_transposed;
  bool pairs_linears;  // There are two, and each has half of every tile, at the same columns.
};

// What the host needs to launch one instance of the kernel.
struct GemmKernel {
  const void* function;
  TileShape tile;
  int shared_bytes;
  bool sums_linears;
};

}  // namespace freenorm::detail
