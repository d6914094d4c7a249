// The rule by which cuBLASLt loses terms, and the way around it.
#include "host/runtime/split_k.h"

#include <gtest/gtest.h>

namespace freenorm::detail {
namespace {

constexpr auto kAnyNumber = [](int) { return true; };

TEST(SplitK, TermsAreDroppedJustWhereThePublishedRuleSays) {
  for (int splits = 1; splits < 64; ++splits) {
    for (int k = 1; k < 20000; ++k) {
      const bool is_faulty = k / 64 % splits == 0 && 0 < k % 64 && k % 64 < splits;
      ASSERT_EQ(drops_terms(k, splits), is_faulty) << k << " in " << splits;
    }
  }
}

TEST(SplitK, AnotherSplitHasEveryTermAndNoEmptyPart) {
  for (int splits = 2; splits <= 132; ++splits) {
    for (int k = 64 * splits + 1; k < 100000; k += 64 * splits) {
      const int other = nearest_whole_split(k, splits, kAnyNumber);
      const std::int64_t part = part_k(k, other);
      ASSERT_GE(part * other, k) << k << " in " << splits;
      ASSERT_LT(part * (other - 1), k) << k << " in " << splits;
    }
  }
}

TEST(SplitK, TheNearestIsTakenAndFewerPartsFirst) {
  EXPECT_EQ(nearest_whole_split(3841, 10, kAnyNumber), 9);
  EXPECT_EQ(nearest_whole_split(3841, 6, kAnyNumber), 7);  // 2 to 6 all divide its 60 K-blocks.
  EXPECT_EQ(nearest_whole_split(3841, 6, [](int other) { return other <= 6; }), 1);
}

}  // namespace
}  // namespace freenorm::detail
