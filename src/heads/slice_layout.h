// How the streaming kernels divide a head among threads, and the rows among groups of threads.
//
// A thread has a slice of eight pairs, so a rotation needs no exchange. The columns that are not
// rotated count as pairs too. A head's threads, a power of two, are a head group.
#pragma once

#include <algorithm>
#include <bit>

#include "heads/head_params.h"

namespace freenorm::detail {

inline constexpr int kSlicePairs = 8;
inline constexpr int kSliceElements = 2 * kSlicePairs;
inline constexpr int kHeadCtaThreads = 256;
static_assert(kMaxHeadSize == std::int64_t{kHeadCtaThreads} * kSliceElements);

constexpr int head_group_size(int head_size) {
  return static_cast<int>(std::bit_ceil<unsigned>(ceil_div(head_size, kSliceElements)));
}

// Whether each half of every slice is eight adjacent columns, which are all rotated or all not.
// In the interleaved layout, the last slice may lack its second half.
constexpr bool has_whole_slices(const HeadLayout& layout) {
  return layout.size % (layout.is_interleaved ? kSlicePairs : kSliceElements) == 0 &&
         layout.rotary_size % kSliceElements == 0;
}

// The column of one element of a slice, or -1 if the head ends before it. The slice's pair j is its
// elements 2j and 2j + 1 in the interleaved layout, and otherwise j and j + 8.
FREENORM_HOST_DEVICE int slice_column(const HeadLayout& layout, int slice, int element) {
  if (layout.is_interleaved) {
    const int column = slice * kSliceElements + element;
    return column < layout.size ? column : -1;
  }
  const int pair = slice * kSlicePairs + element % kSlicePairs;
  const int angles = layout.rotary_size / 2;
  const int second = element / kSlicePairs;
  if (pair >= layout.size / 2) {
    return -1;
  }
  return pair < angles ? pair + second * angles
                       : pair + angles + second * (layout.size / 2 - angles);
}

// A head group keeps one head, and takes every `stripes`-th row. The groups of one stripe are
// adjacent, so that they find the angles of their rows in L1.
struct HeadGrid {
  int group_size = 1;
  int heads = 0;
  int stripes = 0;

  // The fewer the stripes, the fewer the partial sums. The shape alone fixes their number, and so
  // the order of the additions.
  static HeadGrid for_sums(int head_size, int heads, std::int64_t rows) {
    constexpr std::int64_t kEnoughThreads = 1 << 17;
    const int group_size = head_group_size(head_size);
    const std::int64_t enough = ceil_div(kEnoughThreads, std::int64_t{group_size} * heads);
    return {group_size, heads, static_cast<int>(std::min(rows, enough))};
  }

  [[nodiscard]] FREENORM_HOST_DEVICE int groups_per_cta() const {
    return kHeadCtaThreads / group_size;
  }
  [[nodiscard]] int ctas() const {
    return static_cast<int>(
        ceil_div<std::int64_t>(std::int64_t{stripes} * heads, groups_per_cta()));
  }

  struct Place {
    int stripe;  // The last CTA may have groups past the last stripe.
    int head;
  };

  [[nodiscard]] FREENORM_HOST_DEVICE Place place(unsigned cta, unsigned group) const {
    const std::uint64_t index = std::uint64_t{cta} * groups_per_cta() + group;
    const std::uint64_t stripe = index / static_cast<unsigned>(heads);
    return {static_cast<int>(stripe), static_cast<int>(index - stripe * heads)};
  }
};

// The partial sums of the backward pass, which are null unless they are wanted. Those of an affine
// have a row of the head's size for each CTA. Those of the linears' bias have a row for each
// stripe.
struct HeadParts {
  float* weights[kTransformedKinds];
  float* norm_biases[kTransformedKinds];
  float* bias;
};

}  // namespace freenorm::detail
