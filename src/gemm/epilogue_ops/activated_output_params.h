// The activation or the gate after a GEMM, lowered for its kernel.
#pragma once

#include <cuda.h>

#include "device/linear_table.h"
#include "freenorm/activation.h"
#include "gemm/tile_shape.h"

namespace freenorm::detail {

struct ActivatedOutputParams {
  CUtensorMap preactivations[kMaxLinears];  // In panels.
  int is_active;  // With an activation or a gate. A whole word can be tested without a load.
  Activation function;
  bool is_gated;  // The first linear is activated, and the second multiplies it.
  bool stores_preactivations;

  // Each panel of the output takes one to be stored, one to be activated, and one for any factor.
  [[nodiscard]] int epilogue_steps(TileShape tile) const {
    const int panels = tile.panels();
    return is_active == 0 ? panels : is_gated ? panels / 2 * 3 : panels * 2;
  }
};

}  // namespace freenorm::detail
