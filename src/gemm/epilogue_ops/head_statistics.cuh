// Normalizes each head of a warp's rows, in fp32. A head is one, two or four whole panels.
#pragma once

#include "norm/norm_params.h"
#include "warp/fragment.cuh"

namespace freenorm::detail {

// For each panel, a value for each row of the head that the panel belongs to.
template <int kColumns>
struct PerHead {
  static constexpr int kPanels = kColumns / kPanelColumns;

  PerRow<float> panels[kPanels] = {};

  [[nodiscard]] FREENORM_DEVICE float& at(int group, int half) {
    return panels[group * kGroupColumns / kPanelColumns].half[half];
  }

  // Calls `function(value, panel)` for each value.
  template <class Function>
  FREENORM_DEVICE void for_each(Function function) {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      function(panels[panel].half[0], panel);
      function(panels[panel].half[1], panel);
    }
  }

  // Called by a whole warp. Turns each lane's sums over its panels into sums over whole heads.
  FREENORM_DEVICE void add_up(int head_size) {
#pragma unroll
    for (int distance = 1; distance < kPanels; distance *= 2) {
      const PerHead own = *this;
      const bool is_one_head = distance * kPanelColumns < head_size;
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        panels[panel].half[0] += is_one_head ? own.panels[panel ^ distance].half[0] : 0;
        panels[panel].half[1] += is_one_head ? own.panels[panel ^ distance].half[1] : 0;
      }
    }
    for_each([](float& sum, int) { sum += __shfl_xor_sync(kWholeWarp, sum, 1); });
    for_each([](float& sum, int) { sum += __shfl_xor_sync(kWholeWarp, sum, 2); });
  }
};

// Called by a whole warp. Normalizes the heads in the first `columns`, and returns their rstd.
template <int kColumns>
FREENORM_DEVICE PerHead<kColumns> normalize_heads(Accumulator<kColumns>& tile, int columns,
                                                  int head_size, const NormParams& norm) {
  const float share = __fdividef(1, static_cast<float>(head_size));
  if (norm.subtracts_mean) {
    PerHead<kColumns> means;
    tile.for_each(
        [&](float2 pair, int group, int half) { means.at(group, half) += pair.x + pair.y; });
    means.add_up(head_size);
    means.for_each(
        [&](float& sum, int panel) { sum = panel * kPanelColumns < columns ? sum * share : 0; });
    tile.for_each([&](float2& pair, int group, int half) {
      pair = {pair.x - means.at(group, half), pair.y - means.at(group, half)};
    });
  }
  PerHead<kColumns> rstd;
  tile.for_each([&](float2 pair, int group, int half) {
    float& squares = rstd.at(group, half);
    squares = fmaf(pair.y, pair.y, fmaf(pair.x, pair.x, squares));
  });
  rstd.add_up(head_size);
  rstd.for_each([&](float& squares, int panel) {
    squares = panel * kPanelColumns < columns ? rsqrtf(fmaf(squares, share, norm.eps)) : 1;
  });
  tile.for_each([&](float2& pair, int group, int half) {
    pair = {pair.x * rstd.at(group, half), pair.y * rstd.at(group, half)};
  });
  return rstd;
}

}  // namespace freenorm::detail
