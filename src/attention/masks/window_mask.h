// The window mask: which keys each query sees. A causal mask is one such window.
//
// Positions are negative: a sequence's last query and its last key are both at -1. Tiles are laid
// from there too, so a causal mask cuts them along their diagonal, whatever the two lengths are.
#pragma once

#include "attention/long_keys/shape.h"

namespace freenorm::detail {

// Tiles are counted from the end: tile 0 ends the sequence.
FREENORM_HOST_DEVICE constexpr int first_position(int tile, int width) {
  return -(tile + 1) * width;
}

struct Range {
  int begin;
  int end;

  [[nodiscard]] FREENORM_HOST_DEVICE int size() const { return end - begin; }

  // What the two have in common. Even if that is nothing, the result lies within `bounds`.
  [[nodiscard]] FREENORM_HOST_DEVICE Range within(Range bounds) const {
    const auto clamp = [&](int value) {
      return value < bounds.begin ? bounds.begin : value > bounds.end ? bounds.end : value;
    };
    return {clamp(begin), clamp(end)};
  }
};

// A row at position p sees the columns from `p - left` to `p + right`.
struct WindowMask {
  static constexpr int kUnbounded = kMaxLength + 2 * kWorkTileRows;

  int left;
  int right;

  [[nodiscard]] FREENORM_HOST_DEVICE WindowMask transposed() const { return {right, left}; }

  // The tiles of `width` in which any of `rows` sees one of a sequence's `columns`.
  [[nodiscard]] FREENORM_HOST_DEVICE Range tiles_seen(Range rows, int columns, int width) const {
    const int first = rows.begin - left > -columns ? rows.begin - left : -columns;
    const int last = rows.end - 1 + right < -1 ? rows.end - 1 + right : -1;
    return first > last ? Range{0, 0} : Range{(-1 - last) / width, (-1 - first) / width + 1};
  }

  // Whether any of the rows sees any of the columns.
  [[nodiscard]] FREENORM_HOST_DEVICE bool meets(Range rows, Range columns) const {
    return columns.end > rows.begin - left && columns.begin < rows.end + right;
  }

  // Whether any of the rows misses any of the columns.
  [[nodiscard]] FREENORM_HOST_DEVICE bool cuts(Range rows, Range columns) const {
    return columns.begin < rows.end - 1 - left || columns.end - 1 > rows.begin + right;
  }

  // The columns that a row sees, counted from the column at `origin`. The range may reach past
  // either sequence.
  [[nodiscard]] FREENORM_HOST_DEVICE Range columns_seen(int row, int origin) const {
    return {row - origin - left, row - origin + right + 1};
  }
};

}  // namespace freenorm::detail
