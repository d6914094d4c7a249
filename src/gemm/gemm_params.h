// What the loader and the mainloop need to know of `x @ weight.T`.
#pragma once

#include <cuda.h>

#include "gemm/pacing.h"
#include "gemm/schedule.h"
#include "gemm/tile_shape.h"

namespace freenorm::detail {

// An operand that a cluster shares is cut into equal runs of lines, and each of the cluster's first
// `loaders` CTAs sends one run to all.
struct OperandParams {
  CUtensorMap map;  // Its box is one run.
  int lines;
  int loaders;
  bool is_shared;
};

struct GemmParams {
  OperandParams x;
  OperandParams weight;  // As stored: [N, K], or [K, N] if transposed.
  TileSchedule schedule;
  Pacing pacing;
  int blocks;  // Of kBlockDepth each.
  bool weight_transposed;
};

// What the host needs to launch one instance of the kernel.
struct GemmKernel {
  const void* function;
  TileShape tile;
  int shared_bytes;
  int steps;  // Of its epilogue, for each tile.
};

}  // namespace freenorm::detail
