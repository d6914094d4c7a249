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

// Hands out consecutive parts.
class Carver {
 public:
  explicit Carver(Workspace workspace) : next_(static_cast<std::byte*>(workspace.data)) {}

  template <class Element = void>
  Element* take(std::size_t bytes) {
    return static_cast<Element*>(static_cast<void*>(std::exchange(next_, next_ + bytes)));
  }

 private:
  std::byte* next_;
};

}  // namespace freenorm::detail
