// Gathers each row's cosines and sines, in the order of tile_order.h. Hopper only.
//
// The GEMM's epilogue then gets a unit's angles with two coalesced loads, whatever the positions,
// and whatever the dtype and the alignment of the tables.
#pragma once

#include <cuda_runtime_api.h>

#include "heads/tile_order.h"

namespace freenorm::detail {

struct GatherAnglesParams {
  HeadLayout layout;
  RopeTables tables;
  int blocks;    // See angle_blocks.
  void* angles;  // Receives [blocks][rotary units][kUnitAngleEntries] entries.
};

cudaError_t launch_gather_angles(const GatherAnglesParams& params, cudaStream_t stream);

}  // namespace freenorm::detail
