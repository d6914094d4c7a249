// Lays out the portable attention kernels. Planning them is pure, and needs no GPU.
#pragma once

#include "attention/portable/shape.h"
#include "attention/work_tile_list.h"
#include "freenorm/attention.h"
#include "host/runtime/device_facts.h"

namespace freenorm::detail {

struct PortableGrid {
  PortableShape shape = {};
  WorkTileList work_tiles = {};
  int heads_per_cta = 1;  // Of q.
  int splits = 1;
  bool is_on_hopper = false;  // A launch may then overlap the one before it.

  // Along x. There is at least one, to zero any padding.
  [[nodiscard]] int ctas() const {
    return std::max(static_cast<int>(work_tiles.capacity()) * shape.ctas_per_work_tile(), 1);
  }
};

// For a pass without norms. Throws if there are too many CTAs.
PortableGrid portable_grid(PortablePass pass, const AttentionInputs& inputs,
                           const DeviceFacts& device);

// Whether the decode kernel takes a call's attention, with no norm or residual.
bool suits_decoding(const AttentionInputs& inputs);
PortableGrid decode_grid(const AttentionInputs& inputs, const DeviceFacts& device);

// A forward pass in which a CTA has all the heads of its tokens, and so can run the norms. There is
// none if the norms would be faster as kernels of their own.
std::optional<PortableGrid> grid_with_norms(const AttentionInputs& inputs,
                                            const DeviceFacts& device);

}  // namespace freenorm::detail
