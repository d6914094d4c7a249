// An optional argument that a test may leave out.
#pragma once

#include <optional>

namespace freenorm {

template <class Value>
std::optional<Value> when(bool is_present, Value value) {
  return is_present ? std::optional(value) : std::nullopt;
}

}  // namespace freenorm
