// How each warpgroup interleaves its epilogue steps with the next tile's mainloop, so that one
// warpgroup always keeps the tensor cores busy.
#pragma once

#include <algorithm>
#include <cstdint>

#include "gemm/tile_shape.h"

namespace freenorm::detail {

// When a warpgroup runs each epilogue step of the held tile. `due(epilogue_step)` is how many
// K-blocks of the next tile it has started by then.
struct WarpGroupInterleave {
  static constexpr int kUnit = 16;

  int first;
  int spacing;  // The distance between steps, in 1 / kUnit of a K-block.

  [[nodiscard]] FREENORM_HOST_DEVICE int due(int epilogue_step) const {
    return first + static_cast<int>(static_cast<unsigned>(epilogue_step * spacing) / kUnit);
  }
};

// With skew, the second warpgroup starts a tile's last kSkewKBlocks K-blocks only when the first
// has started them all. Each then holds its tile while the other multiplies.
inline constexpr int kSkewKBlocks = 2;

// The waiting warpgroup keeps two stages, and the other needs the rest. The first warpgroup must
// also be unable to run a whole tile ahead, which would overrun their barrier.
constexpr bool can_skew(TileShape tile, int k_blocks) {
  return tile.consumer_warpgroups() == 2 && tile.stages() >= kSkewKBlocks + 2 &&
         k_blocks > tile.stages();
}

struct Interleave {
  WarpGroupInterleave warpgroups[2];  // For even and odd warpgroups.
  bool skews;
};

// What the consumers do besides multiplying and storing. Skew keeps stages for longer, so it loses
// time where the extra work keeps stages too, or has taken their shared memory. With kReloading,
// each epilogue step requests what the next step reads. kActivating, an activation's backward pass,
// does that too, in long steps.
enum class Extra : std::uint8_t { kNothing, kResidual, kMeasuring, kReloading, kActivating };

constexpr Interleave interleave_for(TileShape tile, int epilogue_steps, int k_blocks, Extra extra) {
  // A tile with fewer K-blocks than these limits has none to spare for a full stagger, or for the
  // skew.
  constexpr int kKBlocksForStagger = 8;
  constexpr int kKBlocksForSkew = 16;
  constexpr int kStagger = 2;        // The first step waits on memory for about two K-blocks.
  constexpr int kMaxSpacing = 4;     // This many K-blocks hide any step.
  constexpr int kReloadKBlocks = 1;  // What the last step loads must land before the tile is held.

  const bool skews =
      extra == Extra::kNothing && k_blocks >= kKBlocksForSkew && can_skew(tile, k_blocks);
  // By the second K-block, peers have sent their statistics.
  const int first = k_blocks > 4 ? 2 : 1;
  const bool reloads = extra == Extra::kReloading || extra == Extra::kActivating;
  const int last = skews     ? k_blocks - kSkewKBlocks
                   : reloads ? std::max(k_blocks - kReloadKBlocks, first)
                             : k_blocks;
  // Long steps let the pipeline run low. Where there is time, the warpgroups stay apart throughout,
  // and end early enough for it to fill again.
  const bool ends_early = extra == Extra::kActivating && k_blocks >= kKBlocksForSkew;
  const auto starting_at = [&](int start) {
    const int room = ends_early ? k_blocks - k_blocks / 8 - kStagger - first : last - start;
    const int span = std::min(room, kMaxSpacing * (epilogue_steps - 1));
    return WarpGroupInterleave{start,
                               span * WarpGroupInterleave::kUnit / std::max(epilogue_steps - 1, 1)};
  };
  const int stagger = k_blocks >= kKBlocksForStagger                   ? kStagger
                      : extra == Extra::kMeasuring && first < k_blocks ? 1
                                                                       : 0;
  return {{starting_at(first), starting_at(first + stagger)}, skews};
}

}  // namespace freenorm::detail
