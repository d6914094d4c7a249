// How a call with too few work tiles still fills the GPU.
//
// Several CTAs, the splits, take the same rows, and each a share of the other side. Each leaves its
// part of the result in fp32. A second kernel merges the parts, always in the same order.
#pragma once

#include <algorithm>
#include <cstdint>

#include "attention/masks/window_mask.h"
#include "attention/score_activation.h"

namespace freenorm::detail {

struct Split {
  int index;
  int count;

  // The splits take runs of equal length, but for the last ones.
  [[nodiscard]] FREENORM_HOST_DEVICE Range share_of(Range all) const {
    const int length = ceil_div(all.size(), count);
    const int first = std::min(all.begin + index * length, all.end);
    return {first, first + std::min(length, all.end - first)};
  }
};

// The splits' parts of one result. With one split there are none.
struct SplitParts {
  int splits = 1;
  int tokens = 0;  // In the whole batch.
  int heads = 0;
  int head_size = 0;
  float* rows = nullptr;           // [splits, tokens, heads, head_size]
  SoftmaxTotal* totals = nullptr;  // [splits, tokens, heads]. They weight the parts of a softmax.

  [[nodiscard]] FREENORM_HOST_DEVICE bool exist() const { return splits > 1; }

  [[nodiscard]] FREENORM_HOST_DEVICE float* row(int split, int token, int head) const {
    return rows + index_of(split, token, head) * head_size;
  }
  [[nodiscard]] FREENORM_HOST_DEVICE SoftmaxTotal& total(int split, int token, int head) const {
    return totals[index_of(split, token, head)];
  }

 private:
  [[nodiscard]] FREENORM_HOST_DEVICE std::int64_t index_of(int split, int token, int head) const {
    return (std::int64_t{split} * tokens + token) * heads + head;
  }
};

}  // namespace freenorm::detail
