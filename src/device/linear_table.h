// Several linear layers of one input, whose outputs a kernel treats as lying side by side.
#pragma once

#include <cstdint>
#include <span>

#include "device/portable.h"

namespace freenorm::detail {

// The most linears in one kernel. Each takes room in the parameters of every launch.
inline constexpr int kMaxLinears = 8;

// Each linear starts a new column of tiles.
class LinearTable {
 public:
  struct Location {
    int linear;
    int column_tile;  // Counted within that linear.
  };

  LinearTable() = default;

  LinearTable(std::span<const std::int64_t> widths, int tile_columns) {
    int end = 0;
    for (std::size_t i = 0; i < kMaxLinears; ++i) {
      end +=
          i < widths.size() ? static_cast<int>(ceil_div<std::int64_t>(widths[i], tile_columns)) : 0;
      ends_[i] = end;
    }
  }

  [[nodiscard]] int column_tiles() const { return ends_[kMaxLinears - 1]; }

  // The first column of tiles after those of `linear`.
  [[nodiscard]] FREENORM_HOST_DEVICE int end_of(int linear) const { return ends_[linear]; }

  [[nodiscard]] FREENORM_HOST_DEVICE Location locate(int column_tile) const {
    Location location{0, column_tile};
    while (column_tile >= ends_[location.linear]) {
      location = {location.linear + 1, column_tile - ends_[location.linear]};
    }
    return location;
  }

 private:
  int ends_[kMaxLinears] = {};
};

}  // namespace freenorm::detail
