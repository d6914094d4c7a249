// Adds up the slots of each sample, with the same bits on every run. Ampere and later.
#pragma once

#include <cuda_runtime_api.h>

#include <span>

#include "streaming/block/block_backward_params.h"

namespace freenorm::detail {

struct SlotLayout {
  RowStrips strips;
  int columns;  // The width of the rows that were summed.
  int pitch;    // The floats from one slot to the next, which are whole chunks.
};

// Writes the totals of those of `sums` that are of this `kind`, which all have the same number of
// rows. Launches nothing if there is none.
cudaError_t launch_add_slots(std::span<const ParameterSums> sums, ParameterSums::Kind kind,
                             const SlotLayout& slots, cudaStream_t stream);

}  // namespace freenorm::detail
