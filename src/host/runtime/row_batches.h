// The loop over row batches, by which the unfused paths bound their temporaries.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>

#include "device/layout.h"

namespace freenorm::detail {

struct RowBatch {
  std::int64_t first;
  std::int64_t rows;

  // The batch's rows of a matrix. An absent matrix gives a view with null data.
  template <class Void>
  [[nodiscard]] BasicMatrix<Void> of(const BasicMatrix<Void>& matrix) const {
    return rows_of(matrix, first, rows);
  }
  template <class Void>
  [[nodiscard]] BasicMatrix<Void> of(const std::optional<BasicMatrix<Void>>& matrix) const {
    return of(matrix.value_or(BasicMatrix<Void>{}));
  }
};

template <class Visit>
void for_each_row_batch(std::int64_t rows, std::int64_t row_batch_size, Visit visit) {
  for (std::int64_t first = 0; first < rows; first += row_batch_size) {
    visit(RowBatch{first, std::min(row_batch_size, rows - first)});
  }
}

}  // namespace freenorm::detail
