// The backward pass of an activation or a gate, in the input-gradient GEMM of the linear after it.
//
// With `g` the product, a warp loads a panel of each operand and turns it into its gradient there:
//
//   input   ->  g * factor * slope(input)
//   factor  ->  g * activation(input)
//
// The epilogue rounds wherever PyTorch would.
#pragma once

#include "device/activation.h"
#include "gemm/epilogue_ops/held_panels.cuh"
#include "gemm/epilogues/activation_backward_params.h"
#include "gemm/kernel.cuh"

namespace freenorm::detail {

template <TileShape kTile, class Element>
class ActivationBackward : EpilogueDefaults {
  using Held = HeldPanels<kTile.columns>;
  static constexpr int kWarps = kTile.consumer_warps();
  static constexpr int kStrips = Panel<Element>::kGroups / Strip::kGroups;

 public:
  using Params = ActivationBackwardParams;

  struct Storage {
    std::byte panels[kWarps][2][kPanelBytes];
    Barrier landed[kWarps];  // See PanelLoader.
  };

  using EpilogueDefaults::expect, EpilogueDefaults::observe, EpilogueDefaults::conclude;
  using EpilogueDefaults::kNeedsWholeRows, EpilogueDefaults::kSumsLinears,
      EpilogueDefaults::kMayPairLinears;
  using EpilogueDefaults::start, EpilogueDefaults::load, EpilogueDefaults::shares_pipeline,
      EpilogueDefaults::help, EpilogueDefaults::needs_helper;

  FREENORM_DEVICE ActivationBackward(const Params& params, Storage& storage, Pipeline&,
                                     const TileSchedule&, TileIndex, int warp)
      : params_(params),
        panels_(storage.panels[warp % kWarps][0]),
        loader_(storage.landed[warp % kWarps]) {}

  FREENORM_DEVICE void prepare() const { loader_.prepare(); }

  FREENORM_DEVICE void hold(Accumulator<kTile.columns>& tile, const WarpRows& rows) {
    held_.hold(pack<Element>(tile), rows.coord);
  }

  // Choosing the activation once, and not in each epilogue step, gains a twentieth. It also takes
  // four times as long to compile, so only the tile of large problems does it.
  template <class AdvanceMainloop>
  FREENORM_DEVICE void store_held(AdvanceMainloop advance_mainloop) {
    const auto choose = [&](auto use) FREENORM_INLINE_LAMBDA {
      with_activation_or_identity<kDTypeOf<Element>>(params_.activation, use);
    };
    const auto run = [&](auto with_function) FREENORM_INLINE_LAMBDA {
      params_.is_gated ? store_gated(with_function, advance_mainloop)
                       : store_plain(with_function, advance_mainloop);
    };
    if constexpr (kTile == kGateTileShapes.front()) {
      choose([&](auto function) FREENORM_INLINE_LAMBDA { run([=](auto use) { use(function); }); });
    } else {
      run(choose);
    }
  }

 private:
  // The two panels take turns, so that the next input lands while this one is used.
  template <class WithFunction, class AdvanceMainloop>
  FREENORM_DEVICE void store_plain(WithFunction with_function, AdvanceMainloop advance_mainloop) {
    const auto request = [&](int behind, int index) {
      tma_store_wait();
      loader_.load(params_.input.values, held_.coord(behind), data(index % 2));
    };
    request(0, 0);
#pragma unroll 1
    for (int index = 0; index < Held::kPanels; ++index) {
      int epilogue_step = index * Params::kPlainSteps;
      advance_mainloop(epilogue_step++);
      loader_.wait_for_panel();
      if (index + 1 < Held::kPanels) {
        request(1, index + 1);
      }
      const Panel<Element> panel(data(index % 2));
#pragma unroll
      for (int first = 0; first < panel.kGroups; first += 2 * Strip::kGroups) {
        const int second = first + Strip::kGroups;
        const PackedStrip inputs[] = {panel.read_packed(first), panel.read_packed(second)};
        with_function([&](auto function) {
          panel.write(times_slope(function, held_.front().strip(first), inputs[0]), first);
          panel.write(times_slope(function, held_.front().strip(second), inputs[1]), second);
        });
        advance_mainloop(epilogue_step++);
      }
      store(params_.input, data(index % 2));
      held_.pop();
    }
  }

  template <class WithFunction, class AdvanceMainloop>
  FREENORM_DEVICE void store_gated(WithFunction with_function, AdvanceMainloop advance_mainloop) {
    const Panel<Element> inputs(data(0));
    const Panel<Element> factors(data(1));
#pragma unroll 1
    for (int index = 0; index < Held::kPanels; ++index) {
      advance_mainloop(index * Params::kGatedSteps);
      tma_store_wait();
      loader_.load_two(params_.input.values, params_.factor.values, held_.coord(), data(0));
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        advance_mainloop((index + 1) * Params::kGatedSteps - kStrips + strip);
        if (strip == 0) {
          loader_.wait_for_panel();
        }
        const int first = strip * Strip::kGroups;
        const PackedStrip grad = held_.front().strip(first);
        const PackedStrip input = inputs.read_packed(first);
        const PackedStrip scaled = multiply<Element>(factors.read_packed(first), grad);
        with_function([&](auto function) {
          PackedStrip activated = input;
          activated.for_each([&](std::uint32_t& pair, int, int) {
            pair = pack<Element>(map_floats(input_of(pair), function));
          });
          inputs.write(times_slope(function, scaled, input), first);
          factors.write(multiply<Element>(activated, grad), first);
        });
      }
      store(params_.input, data(0));
      store(params_.factor, data(1));
      held_.pop();
    }
  }

  [[nodiscard]] FREENORM_DEVICE std::byte* data(int panel) const {
    return panels_ + panel * kPanelBytes;
  }

  static FREENORM_DEVICE float2 input_of(std::uint32_t pair) {
    const float2 x = unpack<Element>(pair);
    return std::is_same_v<Element, Float16> ? map_floats(x, without_overflow) : x;
  }

  template <class Function>
  static FREENORM_DEVICE PackedStrip times_slope(Function, PackedStrip grad, PackedStrip input) {
    grad.for_each([&](std::uint32_t& pair, int group, int half) {
      const float2 g = unpack<Element>(pair);
      const float2 x = input_of(input.pairs[group][half]);
      pair = pack<Element>(float2{chain<Function>(g.x, x.x), chain<Function>(g.y, x.y)});
    });
    return grad;
  }

  // Stores a panel of an operand's gradient, and adds up its columns. The fence also orders the
  // warp's reads of the panel before the TMA load that overwrites it.
  FREENORM_DEVICE void store(const ActivationOperand& operand, std::byte* panel) const {
    const TileCoord coord = held_.coord();
    const int lane = fresh_lane_index();
    float2 sums{};
    if (operand.parts != nullptr) {
      __syncwarp();  // Guards reading what other lanes wrote.
      sums = Panel<Element>(panel).column_sums(lane);
    }
    tma_store_fence();
    issue_tma_stores([&] { tma_store(operand.grad, coord, panel); });
    if (const unsigned part = coord.row / unsigned{kWarpRows};
        operand.parts != nullptr && part < params_.parts) {
      float* row = operand.parts + std::int64_t{part} * params_.part_columns;
      reinterpret_cast<float2*>(row + coord.column)[lane] = sums;
    }
  }

  const Params& params_;
  std::byte* panels_;
  PanelLoader loader_;
  Held held_;
};

}  // namespace freenorm::detail
