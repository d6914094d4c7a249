// Pairs a parameter's gradient with its part of a workspace.
#pragma once

#include <optional>

#include "streaming/column_sums.h"

namespace freenorm::detail {

inline ColumnSums column_sums(const std::optional<Vector>& totals, float* parts) {
  return totals ? ColumnSums{*totals, parts} : ColumnSums{};
}

}  // namespace freenorm::detail
