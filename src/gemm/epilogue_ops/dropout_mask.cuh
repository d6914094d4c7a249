// Makes a tile's dropout mask while the tile is multiplied, and applies it.
#pragma once

#include "device/dropout.h"
#include "device/warp.h"
#include "gemm/loader.cuh"
#include "hopper/fragment.cuh"

namespace freenorm::detail {

// A pipeline of one stage, from the spare warp to the consumers. The generator takes over ten
// instructions for each element, which would otherwise keep the tensor cores waiting.
template <TileShape kTile>
class DropoutMask {
  static_assert(kDropoutColumns == kGroupColumns);
  static constexpr int kWordGroups = 32 / kGroupColumns;
  static constexpr int kWords = kTile.columns / (kWordGroups * kGroupColumns);

 public:
  struct Storage {
    std::uint32_t kept[kWords][kTile.rows];  // A bit for each column. Rows lie in different banks.
    PipelineBarriers<1> barriers;
  };

  FREENORM_DEVICE DropoutMask(const DropoutParams& params, Storage& storage, int warp)
      : params_(params),
        storage_(storage),
        pipeline_({storage.kept, 1, 0}, storage.barriers, Sharers::only_this_cta()),
        warp_(warp) {}

  // Called by the consumers.
  FREENORM_DEVICE void prepare() const {
    if (threadIdx.x == 0) {
      storage_.barriers.initialize(kTile.consumer_warps(), 1);
    }
  }

  // Called by the spare warp.
  FREENORM_DEVICE void make(TileCoord tile) {
    const std::uint64_t key = as_uniform_struct(*params_.seed);
    pipeline_.fill([&](std::byte*) {
#pragma unroll 1
      for (unsigned index = lane_index(); index < kWords * kTile.rows; index += kWarpSize) {
        const unsigned word = index / kTile.rows;
        const unsigned row = index % kTile.rows;
        const unsigned first_run = tile.column / kDropoutColumns + word * kWordGroups;
        std::uint32_t kept = 0;
#pragma unroll
        for (int group = 0; group < kWordGroups; ++group) {
          kept |= params_.kept_bits(key, tile.row + row, first_run + group)
                  << group * kGroupColumns;
        }
        storage_.kept[word][row] = kept;
      }
    });
  }

  // Called by a consumer warp.
  FREENORM_DEVICE void apply(Accumulator<kTile.columns>& tile) {
    pipeline_.consumer_wait();
    const int lane = fresh_lane_index();
    const int upper_row = warp_ * kWarpRows + lane / kQuadSize;
    tile.for_each([&](float2& pair, int group, int half) {
      const std::uint32_t word =
          storage_.kept[group / kWordGroups][upper_row + half * (kWarpRows / kHalves)];
      const std::uint32_t own = word >> 2 * (lane % kQuadSize);
      const auto factor = [&](int column) {
        const std::uint32_t bit = 1U << (group % kWordGroups * kGroupColumns + column);
        return (own & bit) != 0 ? params_.kept_factor : 0;
      };
      pair = {pair.x * factor(0), pair.y * factor(1)};
    });
    pipeline_.release_from_warp();
  }

 private:
  const DropoutParams& params_;
  Storage& storage_;
  Pipeline pipeline_;
  int warp_;
};

}  // namespace freenorm::detail
