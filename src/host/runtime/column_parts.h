// Gives the sums for a parameter's gradient their part of a workspace.
#pragma once

#include <optional>

#include "host/runtime/workspace.h"
#include "streaming/column_sums.h"

namespace freenorm::detail {

// A gradient that is not wanted takes nothing.
inline ColumnSums allocate_column_sums(WorkspaceAllocator& workspace,
                                       const std::optional<Vector>& totals,
                                       std::size_t parts_bytes) {
  return totals ? ColumnSums{*totals, workspace.allocate<float>(parts_bytes)} : ColumnSums{};
}

}  // namespace freenorm::detail
