// A reduced mask fits its memory, and its lists give exactly the tiles that are not empty.
#include "attention/masks/block_mask.h"

#include <gtest/gtest.h>

#include <cstdint>
#include <random>
#include <vector>

#include "../../support/log_uniform.h"

namespace freenorm::detail {
namespace {

constexpr int kRounds = 200;

enum class Kind : std::uint8_t { kEmpty, kFull, kPartial };

class BlockMaskTest : public testing::Test {
 protected:
  int below(std::int64_t end) { return static_cast<int>(random_() % end); }

  MaskShape draw_shape() {
    return {1 + below(3), 1 + below(3), below(4) == 0 ? 1 : log_uniform(10, random_),
            below(4) == 0 ? kWorkTileRows * log_uniform(3, random_) : log_uniform(10, random_)};
  }

  BlockMask lay_out(const MaskShape& shape) {
    memory_.resize(BlockMask::of(shape, nullptr).words());
    return BlockMask::of(shape, memory_.data());
  }

  // Counts one more owner of each of these words.
  void claim(const void* first, int words) {
    const std::int64_t start = static_cast<const std::uint32_t*>(first) - memory_.data();
    ASSERT_TRUE(0 <= start && start + words <= std::ssize(memory_)) << start;
    for (int word = 0; word < words; ++word) {
      ++memory_[start + word];
    }
  }

  template <int kColumns>
  void claim_all(const MaskSide<kColumns>& side) {
    for (int list = 0; list < side.list_count(); ++list) {
      claim(side.entries(list), side.tiles + 1);
      claim(side.ranks(list), side.tiles + 1);
      for (int tile = 0; tile < (side.repeats_tile ? 1 : side.tiles); ++tile) {
        for (int head = 0; head < side.heads; ++head) {
          for (int lane = 0; lane < side.kLanes; ++lane) {
            claim(side.lane_bits(side.bit_set(list, tile, head), lane), side.kLaneWords);
          }
        }
      }
    }
  }

  // Writes a list of random tiles as reduce_mask would, and returns their kinds.
  template <int kColumns>
  std::vector<Kind> write_list(const MaskSide<kColumns>& side, int list) {
    std::vector<Kind> kinds(side.tiles);
    int listed = 0;
    for (int tile = 0; tile < side.tiles; ++tile) {
      kinds[tile] = side.repeats_tile && tile > 0 ? kinds[0] : static_cast<Kind>(below(3));
      side.ranks(list)[tile] = listed;
      if (kinds[tile] != Kind::kEmpty) {
        side.entries(list)[listed++] = MaskTile{tile, kinds[tile] == Kind::kPartial}.packed();
      }
    }
    side.ranks(list)[side.tiles] = listed;
    side.entries(list)[side.tiles] = MaskTile{side.tiles, false}.packed();
    return kinds;
  }

  template <int kColumns>
  void check_a_list(const MaskSide<kColumns>& side) {
    const int list = below(side.list_count());
    std::vector<Kind> kinds = write_list(side, list);
    if (side.repeats_tile) {
      kinds.assign(1 + below(20), Kind{kinds[0]});
    }
    const int end = below(std::ssize(kinds) + 1);
    const Range range{below(end + 1), end};
    const Range places = side.places(list, range);
    int place = places.begin;
    for (int index = range.begin; index < range.end; ++index) {
      if (kinds[index] != Kind::kEmpty) {
        ASSERT_LT(place, places.end);
        const MaskTile tile = side.at(list, place++);
        const int head = below(side.heads);
        ASSERT_EQ(tile.index, index);
        ASSERT_EQ(side.bits_to_apply(list, tile, head),
                  kinds[index] == Kind::kPartial ? side.bit_set(list, index, head) : kNoBits);
      }
    }
    ASSERT_EQ(place, places.end);
  }

  std::mt19937 random_{0};
  std::vector<std::uint32_t> memory_;
};

TEST_F(BlockMaskTest, GivesNoWordOfItsMemoryTwoOwners) {
  for (int round = 0; round < kRounds && !HasFailure(); ++round) {
    const MaskShape shape = draw_shape();
    memory_.clear();
    const BlockMask mask = lay_out(shape);
    ASSERT_EQ(mask.words(), std::ssize(memory_));
    claim_all(mask.by_query);
    claim_all(mask.by_key);
    for (const std::uint32_t owners : memory_) {
      // Only a repeated tile leaves bits that are never read.
      ASSERT_TRUE(owners == 1 || (owners == 0 && shape.queries == 1)) << "round " << round;
    }
  }
}

TEST_F(BlockMaskTest, HasAListForEachWorkTileFromTheEnd) {
  const auto check = [&](const auto& side, std::int64_t batch, std::int64_t rows) {
    // A size of one serves any entry, or any row.
    const int entry = below(batch == 1 ? 9 : batch);
    const int later_rows = below(rows == 1 ? 999 : rows);
    const auto work_tiles = ceil_div<std::int64_t>(rows, kWorkTileRows);
    ASSERT_EQ(side.list_count(), batch * work_tiles);
    ASSERT_EQ(side.list_of(entry, -1 - later_rows),
              entry % batch * work_tiles + later_rows % rows / kWorkTileRows);
  };
  for (int round = 0; round < kRounds && !HasFailure(); ++round) {
    const MaskShape shape = draw_shape();
    const BlockMask mask = BlockMask::of(shape, nullptr);
    check(mask.by_query, shape.batch, shape.queries);
    check(mask.by_key, shape.batch, shape.keys);
    EXPECT_GE(mask.by_query.tiles * kKvBlockKeys, shape.keys);
    EXPECT_GE(mask.by_key.tiles * kTileRows, shape.queries);
  }
}

TEST_F(BlockMaskTest, WalksExactlyTheTilesOfARangeThatAreNotEmpty) {
  for (int round = 0; round < 5 * kRounds && !HasFailure(); ++round) {
    SCOPED_TRACE(round);
    const BlockMask mask = lay_out(draw_shape());
    check_a_list(mask.by_query);
    check_a_list(mask.by_key);
  }
}

TEST_F(BlockMaskTest, SharesItsBitsAmongHeadsAndQueriesIfItHasOneOfEach) {
  const auto side = BlockMask::of({.batch = 2, .keys = 300}, nullptr).by_key;
  EXPECT_EQ(side.bit_set(4, 9, 7), side.bit_set(4, 0, 0));
}

TEST_F(BlockMaskTest, HidesNothingIfItIsAbsentOrEmpty) {
  std::uint32_t word = 0;
  for (const BlockMask& mask : {BlockMask{}, BlockMask::of({.queries = 200, .keys = 0}, &word)}) {
    ASSERT_FALSE(mask.by_query.exists() || mask.by_key.exists());
    const Range places = mask.by_query.places(0, {2, 5});
    EXPECT_EQ(places.begin, 2);
    EXPECT_EQ(places.end, 5);
    const MaskTile tile = mask.by_query.at(0, 3);
    EXPECT_EQ(tile.index, 3);
    EXPECT_FALSE(tile.is_partial);
  }
}

}  // namespace
}  // namespace freenorm::detail
