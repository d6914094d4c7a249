// How a workspace is divided.
#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>

#include "device/portable.h"
#include "freenorm/views.h"

namespace freenorm::detail {

// The size of a part, such that the next is aligned.
constexpr std::size_t padded(std::int64_t bytes) {
  return round_up<std::int64_t>(bytes, Workspace::kAlignment);
}

// Hands out consecutive parts. Those of a workspace with no data are all null.
class Carver {
 public:
  explicit Carver(Workspace workspace) : data_(static_cast<std::byte*>(workspace.data)) {}

  template <class Element = void>
  Element* take(std::size_t bytes) {
    const std::size_t offset = std::exchange(used_, used_ + bytes);
    return static_cast<Element*>(static_cast<void*>(data_ == nullptr ? data_ : data_ + offset));
  }

  [[nodiscard]] std::size_t used() const { return used_; }

 private:
  std::byte* data_;
  std::size_t used_ = 0;
};

}  // namespace freenorm::detail
