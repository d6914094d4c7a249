// The compiled instances of the GEMM kernel, as the host sees them. See kernel_table.h.
#pragma once

#include "freenorm/views.h"
#include "gemm/tile_shape.h"

namespace freenorm::detail {

// What the host needs to launch one instance of the kernel.
struct GemmKernel {
  const void* function;  // Null if there is no such instance.
  TileShape tile;
  int shared_bytes;
  bool sums_linears;
};

// Finds the instance for `tile`, among those of one row of the table in one dtype.
template <template <TileShape, class> class EpilogueFor, DType kDType, const auto& kTiles>
GemmKernel find_gemm_instance(TileShape tile);

}  // namespace freenorm::detail
