// The activation or the gate after a GEMM, lowered for its kernel.
#pragma once

#include <cuda.h>

#include "device/linear_table.h"
#include "freenorm/activation.h"
#include "gemm/tile_shape.h"

namespace freenorm::detail {

struct ActivatedOutputParams {
  CUtensorMap preactivations[kMaxLinears];  // A box is one panel.
  // Nonzero if there is an activation or a gate. It is a whole word, which can be tested without a
  // load.
  int is_active;
  Activation function;
  bool is_gated;  // The first linear is activated, and the second multiplies it.
  bool stores_preactivations;

  // Each panel of the output takes one step to be stored, one if it is activated, and one more if
  // it has a factor.
  [[nodiscard]] int epilogue_steps(TileShape tile) const {
    const int panels = tile.panels();
    return is_active == 0 ? panels : is_gated ? panels / 2 * 3 : panels * 2;
  }
};

}  // namespace freenorm::detail
