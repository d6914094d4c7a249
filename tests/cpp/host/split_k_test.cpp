// The rule by which cuBLASLt loses terms, and the way around it.
#include "host/runtime/split_k.h"

#include <gtest/gtest.h>

namespace freenorm::detail {
namespace {

constexpr auto kAnyNumber = [](int) { return true; };

TEST(SplitDepth, TermsAreDroppedJustWhereThePublishedRuleSays) {
  for (int splits = 1; splits < 64; ++splits) {
    for (int depth = 1; depth < 20000; ++depth) {
      const bool is_faulty = depth / 64 % splits == 0 && 0 < depth % 64 && depth % 64 < splits;
      ASSERT_EQ(drops_terms(depth, splits), is_faulty) << depth << " in " << splits;
    }
  }
}

TEST(SplitDepth, AnotherSplitHasEveryTermAndNoEmptyPart) {
  for (int splits = 2; splits <= 132; ++splits) {
    for (int depth = 64 * splits + 1; depth < 100000; depth += 64 * splits) {
      const int other = nearest_whole_split(depth, splits, kAnyNumber);
      const std::int64_t part = part_depth(depth, other);
      ASSERT_GE(part * other, depth) << depth << " in " << splits;
      ASSERT_LT(part * (other - 1), depth) << depth << " in " << splits;
    }
  }
}

TEST(SplitDepth, TheNearestIsTakenAndFewerPartsFirst) {
  EXPECT_EQ(nearest_whole_split(3841, 10, kAnyNumber), 9);
  EXPECT_EQ(nearest_whole_split(3841, 6, kAnyNumber), 7);  // 2 to 6 all divide its 60 blocks.
  EXPECT_EQ(nearest_whole_split(3841, 6, [](int other) { return other <= 6; }), 1);
}

}  // namespace
}  // namespace freenorm::detail
