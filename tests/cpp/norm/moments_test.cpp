// Merged statistics against fp64.
#include "norm/moments.h"

#include <gtest/gtest.h>

#include <random>
#include <span>
#include <vector>

#include "exact_moments.h"

namespace freenorm::detail {
namespace {

Moments rounded_moments(std::span<const float> values) {
  const auto [count, mean, m2] = exact_moments(values);
  return {static_cast<float>(count), static_cast<float>(mean), static_cast<float>(m2)};
}

TEST(Merge, MatchesTheWholeRowHoweverItIsCutAndWhateverItsMean) {
  std::mt19937 random(0);
  for (const float mean : {0.0F, 3.0F, -8192.0F}) {
    for (int trial = 0; trial < 100; ++trial) {
      std::vector<float> row(8 + random() % 4000);
      for (float& value : row) {
        value = std::normal_distribution(mean, 1.0F)(random);
      }
      Moments total;
      for (std::span<const float> rest(row); !rest.empty();) {
        const std::size_t size = std::min<std::size_t>(random() % 257, rest.size());
        total = merge(total, rounded_moments(rest.first(size)));
        rest = rest.subspan(size);
      }
      const Moments whole = rounded_moments(row);
      ASSERT_EQ(total.count, whole.count);
      ASSERT_NEAR(total.mean, whole.mean, 1e-6 * (1 + std::abs(mean)));
      ASSERT_NEAR(total.m2 / whole.m2, 1, 1e-3);
    }
  }
}

TEST(Merge, CountsTheDistanceBetweenParts) {
  const Moments total = merge({256, -3, 0}, {256, 3, 0});
  EXPECT_EQ(total.mean, 0);
  EXPECT_FLOAT_EQ(rstd(total, 0), 1.0F / 3);
}

TEST(Merge, AnEmptyPartChangesNothing) {
  const Moments part{192, 1e30F, 5};
  for (const Moments total : {merge({}, part), merge(part, {})}) {
    EXPECT_EQ(total.count, part.count);
    EXPECT_EQ(total.mean, part.mean);
    EXPECT_EQ(total.m2, part.m2);
  }
}

TEST(DivideByCount, IsExactWhenTheQuotientIs) {
  for (int count = 1; count <= 20000; ++count) {
    const auto divisor = static_cast<float>(count);
    ASSERT_EQ(divide_by_count(8192 * divisor, divisor), 8192);
  }
}

}  // namespace
}  // namespace freenorm::detail
