// RoPE on one head in fp64: what the tests compare with.
#pragma once

#include <utility>

#include "../norm/exact_norm.h"

namespace freenorm {

// The two columns that an angle rotates.
inline std::pair<int, int> pair_of(int angle, int angles, bool is_interleaved) {
  return is_interleaved ? std::pair(2 * angle, 2 * angle + 1) : std::pair(angle, angle + angles);
}

struct ExactAngles {
  Row cos;
  Row sin;
  bool is_interleaved = false;

  [[nodiscard]] int size() const { return static_cast<int>(cos.size()); }

  // A `sign` of -1 undoes the rotation.
  [[nodiscard]] Row rotated(const Row& head, double sign = 1) const {
    Row result = head;
    for (int i = 0; i < size(); ++i) {
      const auto [a, b] = pair_of(i, size(), is_interleaved);
      result[a] = head[a] * cos[i] - sign * head[b] * sin[i];
      result[b] = head[b] * cos[i] + sign * head[a] * sin[i];
    }
    return result;
  }

  // The most by which these errors of a head can change each column of its rotation.
  [[nodiscard]] Row spread(const Row& errors) const {
    Row result = errors;
    for (int i = 0; i < size(); ++i) {
      const auto [a, b] = pair_of(i, size(), is_interleaved);
      result[a] = std::abs(errors[a] * cos[i]) + std::abs(errors[b] * sin[i]);
      result[b] = std::abs(errors[b] * cos[i]) + std::abs(errors[a] * sin[i]);
    }
    return result;
  }
};

}  // namespace freenorm
