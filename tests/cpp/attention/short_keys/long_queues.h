// A small call in which each peer group's queue has several stretches, of several slices each.
#pragma once

#include <vector>

namespace freenorm {

struct LongQueues {
  static constexpr int kHeads = 2;
  static constexpr int kPeerGroups = 2;

  // Two sequences are cut, and the others are short or empty. There is padding on both sides.
  [[nodiscard]] static std::vector<int> offsets() {
    std::vector<int> result{3};
    for (const int length : {1866, 1, 7866, 0, 129, 4933, 1520}) {
      result.push_back(result.back() + length);
    }
    return result;
  }

  [[nodiscard]] static int tokens() { return offsets().back() + 70; }
};

}  // namespace freenorm
