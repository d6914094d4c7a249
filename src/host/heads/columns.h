// Views of some columns of a matrix or a vector.
#pragma once

#include <cstddef>
#include <type_traits>

#include "freenorm/views.h"

namespace freenorm::detail {

// The columns from `first` to before `end`. An absent view, which has no columns, stays absent.
template <class Void>
BasicMatrix<Void> columns_between(BasicMatrix<Void> matrix, std::int64_t first, std::int64_t end) {
  using Byte = std::conditional_t<std::is_const_v<Void>, const std::byte, std::byte>;
  if (matrix.data != nullptr) {  // A call that is only planned may have no data.
    matrix.data =
        static_cast<Byte*>(matrix.data) + first * matrix.column_stride * size_of(matrix.dtype);
  }
  matrix.columns = matrix.columns > 0 ? end - first : 0;
  return matrix;
}

inline ConstVector columns_between(const ConstVector& vector, std::int64_t first,
                                   std::int64_t end) {
  const auto row =
      columns_between(ConstMatrix{vector.data, vector.dtype, 1, vector.size}, first, end);
  return {row.data, row.dtype, row.columns};
}

}  // namespace freenorm::detail
