// Divisor against the language's own division.
#include "device/divisor.h"

#include <gtest/gtest.h>

#include <climits>
#include <random>

namespace freenorm::detail {
namespace {

TEST(Divisor, IsExactAroundEveryKindOfMultiple) {
  std::mt19937 random(0);
  const auto check = [&](int value) {
    const int multiple = static_cast<int>(random() % (INT_MAX / value)) * value + value;
    const int last = INT_MAX / value * value;
    for (const int dividend : {0, value - 1, value, multiple - 1, multiple, last - 1, INT_MAX}) {
      ASSERT_EQ(dividend / Divisor(value), dividend / value) << dividend << " / " << value;
    }
  };
  for (int bits = 1; bits < 31; ++bits) {
    for (const int step : {-1, 0, 1}) {
      check((1 << bits) + step);
    }
    for (int round = 0; round < 1000; ++round) {
      check(static_cast<int>(random() >> bits) | 1);
    }
  }
}

}  // namespace
}  // namespace freenorm::detail
