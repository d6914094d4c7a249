// Sequences for the attention kernels to divide.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <limits>
#include <numeric>
#include <random>
#include <vector>

#include "../support/log_uniform.h"
#include "attention/tiles.h"
#include "device/sequences.h"
#include "freenorm/views.h"

namespace freenorm::detail {

using Numbers = std::vector<std::int64_t>;

inline constexpr int kMostRows = static_cast<int>(kMaxExtent);

inline Numbers offsets_of(Numbers lengths, std::int64_t first = 0) {
  lengths.insert(lengths.begin(), first);
  std::partial_sum(lengths.begin(), lengths.end(), lengths.begin());
  return lengths;
}

template <class Index>
Sequences packed(const std::vector<Index>& offsets, std::int64_t rows) {
  return {offsets.data(), sizeof(Index) == 8, static_cast<int>(offsets.size()) - 1,
          static_cast<int>(rows)};
}

// In no order, and some far outside their tensor.
template <class Index>
std::vector<Index> wild_offsets(int rows, std::mt19937& random) {
  using Limits = std::numeric_limits<Index>;
  std::vector<Index> offsets(log_uniform(8, random));
  std::ranges::generate(offsets, [&] {
    const Index choices[]{Limits::min(), Limits::max(),
                          std::uniform_int_distribution(Limits::min(), Limits::max())(random),
                          std::uniform_int_distribution<Index>(-100, rows + 100)(random)};
    return choices[std::min(std::uniform_int_distribution(0, 9)(random), 3)];
  });
  return offsets;
}

class ImaginedSequences : public testing::Test {
 protected:
  // From 0 to 2^bits - 1.
  int draw(double bits) { return static_cast<int>(log_uniform(bits, random_)) - 1; }

  // Rounds differ in the lengths' range, in whether they are whole tiles, and in leading padding.
  Numbers draw_offsets(int round) {
    Numbers lengths(draw(11));
    const int unit = round % 3 == 0 ? kTileRows : 1;
    std::ranges::generate(lengths, [&] { return draw(1 + round % 14) * unit; });
    return offsets_of(lengths, round % 2 == 0 ? 0 : draw(12));
  }

  std::mt19937 random_{0};
};

}  // namespace freenorm::detail
