// The cache of plans and of cuBLASLt's algorithms.
#include "host/runtime/recent_results.h"

#include <gtest/gtest.h>

#include <stdexcept>

namespace freenorm::detail {
namespace {

using Cache = RecentResults<int, int>;
constexpr int kCapacity = Cache::kCapacity;

bool computes(Cache& cache, int key) {
  bool has_computed = false;
  const auto negate = [&] {
    has_computed = true;
    return -key;
  };
  EXPECT_EQ(cache.get(key, negate), -key);
  return has_computed;
}

TEST(RecentResults, KeepsTheLatestAndDropsTheOldest) {
  Cache cache;
  for (int key = 0; key < 3 * kCapacity; ++key) {
    EXPECT_TRUE(computes(cache, key));
  }
  for (int key = 2 * kCapacity; key < 3 * kCapacity; ++key) {
    EXPECT_FALSE(computes(cache, key));
  }
  EXPECT_TRUE(computes(cache, 2 * kCapacity - 1));
}

TEST(RecentResults, KeepsNothingOfAFailure) {
  Cache cache;
  EXPECT_THROW(cache.get(1, []() -> int { throw std::runtime_error("no"); }), std::runtime_error);
  EXPECT_TRUE(computes(cache, 1));
}

}  // namespace
}  // namespace freenorm::detail
