// Brings a tile's dropout mask into shared memory, and applies it.
#pragma once

#include "device/async_copy.cuh"
#include "gemm/dropout_bits.h"
#include "gemm/loader.cuh"
#include "warp/fragment.cuh"

namespace freenorm::detail {

// A pipeline of one stage, from the helper warp to the consumers.
template <TileShape kTile>
class DropoutMask {
  static constexpr int kWordGroups = DropoutBits::kWordColumns / kGroupColumns;
  static constexpr int kWords = kTile.columns / DropoutBits::kWordColumns;

 public:
  struct Storage {
    alignas(uint4) std::uint32_t kept[kWords][kTile.rows];
    PipelineBarriers<1> barriers;
  };

  FREENORM_DEVICE DropoutMask(Storage& storage, int warp)
      : storage_(storage),
        pipeline_({storage.kept, 1, 0}, storage.barriers, Sharers::only_this_cta()),
        warp_(warp) {}

  // Called by the consumers.
  FREENORM_DEVICE void prepare() const {
    if (threadIdx.x == 0) {
      storage_.barriers.initialize(kTile.consumer_warps(), 1);
    }
  }

  // Called by the helper warp. Each lane copies four rows of each word.
  FREENORM_DEVICE void load(const DropoutBits& bits, TileCoord tile) {
    constexpr int kLaneRows = sizeof(uint4) / sizeof(std::uint32_t);
    static_assert(kTile.rows == kLaneRows * kWarpSize);
    const int own_row = kLaneRows * fresh_lane_index();
    pipeline_.fill([&](std::byte*) {
#pragma unroll 1
      for (int index = 0; index < kWords; ++index) {
        const int word = tile.column / DropoutBits::kWordColumns + index;
        const bool exists = tile.row < bits.rows && word < bits.words;
        const std::uint32_t* source = exists ? bits.at(tile.row + own_row, word) : bits.data;
        cp_async_zfill<false>(reinterpret_cast<uint4&>(storage_.kept[index][own_row]),
                              reinterpret_cast<const uint4*>(source), exists);
      }
      cp_async_commit();
      cp_async_wait<0>();
    });
  }

  // Called by a consumer warp.
  FREENORM_DEVICE void apply(Accumulator<kTile.columns>& tile, float kept_factor) {
    pipeline_.consumer_wait();
    const int lane = fresh_lane_index();
    const int upper_row = warp_ * kWarpRows + lane / kQuadSize;
    tile.for_each([&](float2& pair, int group, int half) {
      const std::uint32_t word =
          storage_.kept[group / kWordGroups][upper_row + half * (kWarpRows / kHalves)];
      const std::uint32_t own = word >> 2 * (lane % kQuadSize);
      const auto factor = [&](int column) {
        const std::uint32_t bit = 1U << (group % kWordGroups * kGroupColumns + column);
        return (own & bit) != 0 ? kept_factor : 0;
      };
      pair = {pair.x * factor(0), pair.y * factor(1)};
    });
    pipeline_.release_from_warp();
  }

 private:
  Storage& storage_;
  Pipeline pipeline_;
  int warp_;
};

}  // namespace freenorm::detail
