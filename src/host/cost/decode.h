// The time of the decode kernel.
#pragma once

#include "decode/decode_shape.h"
#include "host/cost/model.h"

namespace freenorm::detail {

struct DecodeGrid {
  int tiles;  // Each has a cluster.
  int linears_in_a_tile;
};

double decode_time(const ProductShape& product, const DecodeShape& shape, DecodeGrid grid,
                   const CostModel& model);

}  // namespace freenorm::detail
