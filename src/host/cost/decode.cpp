// The time of the decode kernel. Its bounds are DRAM, an SM's loads, and a warpgroup's own work.
#include "host/cost/decode.h"

#include <algorithm>

namespace freenorm::detail {
namespace {

double share_of_rows(const DecodeShape& shape) {
  return real(shape.x_box_rows()) / DecodeShape::kMaxRows;
}

// The time that a CTA takes for its slice of K.
double slice_time(const DecodeShape& shape, const CostParameters& fitted) {
  const double k_block =
      (shape.norm == DecodeNorm::kNone ? fitted.decode_k_block : fitted.decode_normalized_k_block) +
      fitted.decode_rows * share_of_rows(shape) +
      fitted.decode_box * ceil_div(shape.columns, kBoxRows);
  const double multiply = k_block * ceil_div(shape.slice_k_blocks(), DecodeShape::kWarpGroups);
  const double measure =
      shape.measures_first() ? fitted.decode_first_pass * multiply + fitted.decode_exchange : 0;
  return overlapped(measure + multiply,
                    fitted.decode_line * shape.slice_k_blocks() * shape.columns);
}

// The time that a cluster takes to add up its slices, and to store its tile.
double sum_time(const DecodeShape& shape, int linears, const CostParameters& fitted) {
  const int strips = shape.columns / linears / DecodeShape::kColumnMultiple;
  const int warp_strips = linears * ceil_div(strips, DecodeShape::kWarpGroups * shape.splits);
  return fitted.decode_strip * warp_strips +
         fitted.decode_sum * share_of_rows(shape) * shape.columns / DecodeShape::kMaxColumns +
         fitted.decode_split * (shape.splits - 1);
}

}  // namespace

double decode_time(const ProductShape& product, const DecodeShape& shape, DecodeGrid grid,
                   const CostModel& model) {
  const CostParameters& fitted = model.parameters;
  const int resident_tiles = model.device.resident_clusters[shape.splits];
  const double waves = ceil_div(grid.tiles, resident_tiles);
  const double ends = fitted.decode_launch + sum_time(shape, grid.linears_in_a_tile, fitted) +
                      (shape.norm == DecodeNorm::kNone ? 0 : fitted.decode_affine);
  // The kernel is not persistent, so each wave starts and ends as the first did. Between two waves,
  // other CTAs keep DRAM busy.
  return fitted.decode_cta * std::min(grid.tiles, resident_tiles) * shape.splits + ends +
         overlapped(waves * slice_time(shape, fitted) + (waves - 1) * ends,
                    model.dram_time(product.weight_bytes()));
}

}  // namespace freenorm::detail
