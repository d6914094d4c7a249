// Divides a matrix into strips of adjacent rows, one for each row group of each part.
//
// Strips take no notice of samples, so all have the same work. A run is the rows that a strip and a
// sample share. Each run leaves its sums in a slot of its own. From one run to the next, the strip
// or the sample goes up, so their sum numbers the slots.
//
//   strip    |      0      |      1      |      2      |
//   sample   |    0    |    1    |    2    |    3      |
//   slot     |    0    | 1 |  2  |   3   |4|    5      |
#pragma once

#include <algorithm>
#include <cstdint>

#include "streaming/streaming_grid.h"

namespace freenorm::detail {

struct RowStrips {
  int rows = 0;
  int strip_rows = 1;
  int sample_rows = 1;

  // An empty matrix gets no rows, and so no slots.
  static constexpr RowStrips of(const StreamingGrid& shape, std::int64_t rows,
                                std::int64_t samples) {
    if (shape.parts() == 0) {
      return {};
    }
    const std::int64_t strips = std::int64_t{shape.parts()} * shape.row_groups;
    return {static_cast<int>(rows), static_cast<int>(ceil_div(rows, strips)),
            static_cast<int>(rows / samples)};
  }

  // The last strips may reach past the matrix.
  [[nodiscard]] FREENORM_HOST_DEVICE constexpr int begin(int strip) const {
    return strip * strip_rows;
  }

  [[nodiscard]] FREENORM_HOST_DEVICE constexpr int sample_of(int row) const {
    return static_cast<int>(static_cast<unsigned>(row) / static_cast<unsigned>(sample_rows));
  }

  // Where the run that has this row ends, if `left` of the strip's rows lie from there on. Past the
  // matrix there is no run, and the result is the row itself.
  [[nodiscard]] FREENORM_HOST_DEVICE constexpr int run_end(int row, int left) const {
    return row < rows ? std::min((sample_of(row) + 1) * sample_rows, row + left) : row;
  }

  [[nodiscard]] FREENORM_HOST_DEVICE constexpr unsigned slot_of(int row) const {
    return static_cast<unsigned>(row) / static_cast<unsigned>(strip_rows) + sample_of(row);
  }

  // A sample's runs have every slot from first_slot to just before end_slot.
  [[nodiscard]] FREENORM_HOST_DEVICE constexpr unsigned first_slot(int sample) const {
    return rows > 0 ? slot_of(sample * sample_rows) : 0;
  }
  [[nodiscard]] FREENORM_HOST_DEVICE constexpr unsigned end_slot(int sample) const {
    return rows > 0 ? slot_of((sample + 1) * sample_rows - 1) + 1 : 0;
  }

  [[nodiscard]] constexpr std::int64_t slots() const {
    return rows > 0 ? slot_of(rows - 1) + 1 : 0;
  }
};

}  // namespace freenorm::detail
