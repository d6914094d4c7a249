// The checks of extents and of a workspace.
#include "host/validate/checker.h"

namespace freenorm::detail {

void validate_extents(const char* name, std::int64_t rows, std::int64_t columns) {
  require(0 <= rows && rows <= kMaxExtent && 0 <= columns && columns <= kMaxExtent, name,
          " has shape [", rows, ", ", columns, "]; expected extents from 0 to ", kMaxExtent);
}

void validate(Workspace workspace, std::size_t needed_bytes) {
  if (needed_bytes > 0) {
    require(workspace.bytes >= needed_bytes, "workspace has ", workspace.bytes,
            " bytes; expected the plan's ", needed_bytes);
    require(workspace.data != nullptr && is_aligned(workspace.data, Workspace::kAlignment),
            "workspace starts at ", workspace.data, "; expected device memory aligned to ",
            Workspace::kAlignment, " bytes");
  }
}

}  // namespace freenorm::detail
