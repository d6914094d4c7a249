// The time of the decode kernel.
#pragma once

#include "decode/decode_shape.h"
#include "host/cost/model.h"

namespace freenorm::detail {

// `tiles` is the number of clusters in the grid.
double decode_time(const ProductShape& product, const DecodeShape& shape, int tiles,
                   const CostModel& model);

}  // namespace freenorm::detail
