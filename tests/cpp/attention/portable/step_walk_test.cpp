// Between them, the splits of a CTA's rows take each step that those rows may see, and take it
// once.
#include "attention/portable/step_walk.h"

#include <gtest/gtest.h>

#include <random>
#include <tuple>
#include <vector>

namespace freenorm::detail {
namespace {

using Taken = std::tuple<int, int, std::uint32_t>;

class StepWalkTest : public testing::Test {
 protected:
  int below(int end) { return static_cast<int>(random_() % end); }
  int side() { return below(3) == 0 ? WindowMask::kUnbounded : below(400); }

  // A mask of one list, whose tiles are empty (0), full (1) or partial (2).
  template <int kColumns>
  MaskSide<kColumns> mask_of(const std::vector<int>& kinds, int heads) {
    const auto tiles = static_cast<int>(kinds.size());
    lists_.assign(std::size_t{2} * (tiles + 1), -1);
    const MaskSide<kColumns> mask{lists_.data(), nullptr, 1, 1, tiles, heads, false};
    int listed = 0;
    for (int tile = 0; tile < tiles; ++tile) {
      mask.ranks(0)[tile] = listed;
      if (kinds[tile] != 0) {
        mask.entries(0)[listed++] = MaskTile{tile, kinds[tile] == 2}.packed();
      }
    }
    mask.ranks(0)[tiles] = listed;
    return mask;
  }

  template <int kWidth, int kColumns>
  void check_a_walk() {
    const int last_row = -1 - 16 * below(40);
    const int first_head = below(3);
    const Sight sight{.window = {side(), side()},
                      .sequence = 0,
                      .rows = {last_row - below(128), last_row + 1},
                      .columns = below(8) == 0 ? 0 : below(900),
                      .heads = {first_head, first_head + 1 + below(3)}};
    const bool has_mask = below(2) == 0;
    std::vector<int> kinds(ceil_div(sight.columns, kColumns));
    std::ranges::generate(kinds, [&] { return has_mask ? below(3) : 1; });
    const auto mask = has_mask ? mask_of<kColumns>(kinds, sight.heads.end) : MaskSide<kColumns>{};

    std::vector<Taken> expected;
    for (int head = sight.heads.begin; head < sight.heads.end; ++head) {
      for (int position = -kWidth; position + kWidth > -sight.columns; position -= kWidth) {
        const int tile = ~position / kColumns;
        const Range columns{std::max(position, -sight.columns), position + kWidth};
        if (columns.size() > 0 && kinds[tile] != 0 && sees_any(sight, columns)) {
          expected.emplace_back(head, position,
                                kinds[tile] == 2 ? mask.bit_set(0, tile, head) : kNoBits);
        }
      }
    }
    std::vector<Taken> taken;
    const int splits = 1 + below(6);
    for (int split = 0; split < splits; ++split) {
      for (StepWalk<kWidth, kColumns> walk(mask, sight, {split, splits});
           walk.step().head != Step::kNoHead; walk.advance()) {
        taken.emplace_back(walk.step().head, walk.step().position, walk.step().bit_set);
      }
    }
    ASSERT_EQ(taken, expected);
  }

 private:
  static bool sees_any(const Sight& sight, Range columns) {
    bool sees = false;
    for (int row = sight.rows.begin; row < sight.rows.end; ++row) {
      const Range seen = sight.window.columns_seen(row, 0);
      sees |= std::max(seen.begin, columns.begin) < std::min(seen.end, columns.end);
    }
    EXPECT_EQ(sight.window.meets(sight.rows, columns), sees);
    return sees;
  }

  std::mt19937 random_{0};
  std::vector<int> lists_;
};

TEST_F(StepWalkTest, TakesEachStepOnceUnderAnyMasksAndSplits) {
  for (int round = 0; round < 1000 && !HasFailure(); ++round) {
    SCOPED_TRACE(round);
    check_a_walk<16, kKvBlockKeys>();
    check_a_walk<64, kKvBlockKeys>();
    check_a_walk<32, kTileRows>();
  }
}

}  // namespace
}  // namespace freenorm::detail
