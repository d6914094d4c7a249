// Dropout on a warp's probs, with the mask that include/freenorm/attention.h defines.
//
// One call of the generator gives a lane its elements of a strip whose rows are queries. The
// backward kernel has the keys as its rows, so it makes the same calls, and transposes the bits.
#pragma once

#include "device/dropout.h"
#include "warp/fragment.cuh"

namespace freenorm::detail {

enum class RowsAre : std::uint8_t { kQueries, kKeys };

// Where a warp's tile of scores lies.
struct ScorePlace {
  int head;
  int token;  // That of the sequence's first query.
  int query;  // The positions of the tile's first query and first key.
  int key;
};

// Has a bit for each of a lane's elements, which is set if the element is dropped. It needs no
// score, so it can be made while registers or issue slots are free. A whole warp calls each member.
template <int kColumns, RowsAre kRows, bool kDrops>
class ScoreDropout {
 public:
  // With `kDrops` this is always true. The test stays because ptxas, with no branch in its way,
  // moves dropout's work to where the scores fill the registers.
  static FREENORM_DEVICE bool applies(const DropoutParams& params) {
    return kDrops && params.is_present();
  }

  ScoreDropout() = default;  // Drops nothing.

  FREENORM_DEVICE ScoreDropout(const DropoutParams& params, ScorePlace place) {
    if (!applies(params)) {
      return;
    }
    const std::uint64_t seed = *params.seed;
    // A threshold of 2^16 does not fit, but its `kept_factor` is zero.
    const std::uint32_t thresholds = min(params.threshold, 0xFFFFU) * kBothHalves;
    const std::uint32_t negated = -min(params.threshold, 0xFFFFU) % 0x10000 * kBothHalves;
#pragma unroll
    for (int strip = 0; strip < kColumns / kStripColumns; ++strip) {
      const int offset = strip * kStripColumns;
      const std::uint32_t query = place.query + fragment_row(0) + (kIsTransposed ? offset : 0);
      const std::uint32_t key = place.key + fragment_column(0) + (kIsTransposed ? 0 : offset);
      // The words that differ between lanes are the two that the first round does not multiply.
      const PhiloxWords numbers = philox({static_cast<std::uint32_t>(place.head), query,
                                          static_cast<std::uint32_t>(place.token), key},
                                         seed);
#pragma unroll
      for (int i = 0; i < kStripPairs; ++i) {
        // In each half, this is 1 if the number is below the threshold, and otherwise 0.
        const std::uint32_t is_below =
            __viaddmin_u16x2(__vminu2(numbers.at[i], thresholds), negated, kBothHalves);
        words_[strip / kWordStrips] += is_below << (strip % kWordStrips * kStripPairs + i);
      }
    }
    if constexpr (kIsTransposed) {
#pragma unroll
      for (std::uint32_t& word : words_) {
        asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(word));
      }
    }
  }

  // Zeroes the dropped elements. The caller applies `kept_factor` where that costs least.
  FREENORM_DEVICE void hide(Accumulator<kColumns>& tile) const {
    tile.for_each([&](float2& pair, int group, int half) {
      const int strip = group / Strip::kGroups;
      const int own = group % Strip::kGroups;
      const int i = kIsTransposed ? 2 * half + own : 2 * own + half;
      const std::uint32_t bit = 1U << (strip % kWordStrips * kStripPairs + i);
      const std::uint32_t word = words_[strip / kWordStrips];
      pair = {(word & bit) != 0 ? 0 : pair.x, (word & bit << 16) != 0 ? 0 : pair.y};
    });
  }

 private:
  static constexpr bool kIsTransposed = kRows == RowsAre::kKeys;
  static constexpr int kStripColumns = Strip::kGroups * kGroupColumns;
  static constexpr int kStripPairs = Strip::kGroups * kHalves;
  static constexpr int kWordStrips = 16 / kStripPairs;
  static constexpr std::uint32_t kBothHalves = 0x10001;

  // The first element of each pair has its bit in a word's low half, and the second in the high.
  std::uint32_t words_[ceil_div(kColumns / kStripColumns, kWordStrips)] = {};
};

}  // namespace freenorm::detail
