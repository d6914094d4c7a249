// A call's dropout mask as bits, in temporary memory, for the GEMM that follows.
//
// The GEMM does not make them itself. Beside busy tensor cores, a warp takes longer for a tile's
// random numbers than the tile's MMAs do.
#pragma once

#include <cstdint>

#include "gemm/tile_shape.h"

namespace freenorm::detail {

// A word has the bits of 32 columns of one row, and is set where they are kept. The words of
// adjacent rows are adjacent.
struct DropoutBits {
  static constexpr int kWordColumns = 32;

  std::uint32_t* data = nullptr;
  int rows = 0;   // Rounded up to whole tiles.
  int words = 0;  // In each row.

  static constexpr DropoutBits of(std::int64_t rows, std::int64_t columns) {
    return {nullptr, static_cast<int>(round_up<std::int64_t>(rows, kBlockTileRows)),
            static_cast<int>(ceil_div<std::int64_t>(columns, kWordColumns))};
  }

  [[nodiscard]] constexpr std::int64_t bytes() const {
    return std::int64_t{rows} * words * std::int64_t{sizeof(*data)};
  }

  [[nodiscard]] FREENORM_HOST_DEVICE std::uint32_t* at(int row, int word) const {
    return data + (std::int64_t{word} * rows + row);
  }
};

}  // namespace freenorm::detail
