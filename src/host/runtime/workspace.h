// How a workspace is divided.
#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>

#include "device/portable.h"
#include "freenorm/views.h"

namespace freenorm::detail {

// Rounds up the size of a part, so that the part after it is aligned.
constexpr std::size_t padded(std::int64_t bytes) {
  return round_up<std::int64_t>(bytes, Workspace::kAlignment);
}

// How many of these optional results are wanted, and so need a part each.
template <class... Optionals>
constexpr int count_present(const Optionals&... optionals) {
  return (static_cast<int>(optionals.has_value()) + ...);
}

// Hands out consecutive parts. If the workspace has no data, every part is null.
class WorkspaceAllocator {
 public:
  explicit WorkspaceAllocator(Workspace workspace)
      : data_(static_cast<std::byte*>(workspace.data)) {}

  template <class Element = void>
  Element* allocate(std::size_t bytes) {
    const std::size_t offset = std::exchange(used_, used_ + bytes);
    return static_cast<Element*>(static_cast<void*>(data_ == nullptr ? data_ : data_ + offset));
  }

  Workspace allocate_workspace(std::size_t bytes) { return {allocate(bytes), bytes}; }

  [[nodiscard]] std::size_t used() const { return used_; }

 private:
  std::byte* data_;
  std::size_t used_ = 0;
};

}  // namespace freenorm::detail
