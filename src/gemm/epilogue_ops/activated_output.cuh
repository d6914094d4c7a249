// Applies an activation or a gate to a held tile, on its way out. As in PyTorch, the activation's
// input and its result are both rounded.
#pragma once

#include "device/activation.h"
#include "gemm/epilogue_ops/activated_output_params.h"
#include "gemm/epilogue_ops/held_panels.cuh"

namespace freenorm::detail {

// Called by a whole warp. With a gate, the tile's second half has the factors for its first.
template <class Element, int kColumns, class AdvanceMainloop>
FREENORM_DEVICE void store_activated(HeldPanels<kColumns>& held, const OutputWriter& writer,
                                     const ActivatedOutputParams& params, const CUtensorMap& output,
                                     int linear, AdvanceMainloop advance_mainloop) {
  constexpr int kPanels = HeldPanels<kColumns>::kPanels;
  constexpr int kFactors = kPanels / 2;
  const bool is_gated = kPanels % 2 == 0 && params.is_gated;
  const auto save = [&](int which, const PackedPanel& values) {
    if (params.stores_preactivations) {
      writer.store_packed<Element>(params.preactivations[which], held.coord(), values);
    }
  };
  int epilogue_step = 0;
#pragma unroll 1
  for (int index = 0; index < (is_gated ? kFactors : kPanels); ++index) {
    advance_mainloop(epilogue_step++);
    auto values = held.front();
    save(linear, values);
    with_activation<kDTypeOf<Element>>(params.function, [&](auto activate) {
      values.for_each([&](std::uint32_t& pair, int, int) {
        pair = pack<Element>(map_floats(unpack<Element>(pair), activate));
      });
    });
    if (is_gated) {
      advance_mainloop(epilogue_step++);
      const auto factors = held.front(kFactors);
      save(1, factors);
      values = multiply<Element>(values, factors);
    }
    advance_mainloop(epilogue_step++);
    writer.store_packed<Element>(output, held.coord(), values);
    held.pop();
  }
}

}  // namespace freenorm::detail
