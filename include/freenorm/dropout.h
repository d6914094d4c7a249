// Dropout whose mask is a function of a seed and of each element's place, and so is never stored.
#pragma once

#include <cstdint>

#include "freenorm/status.h"
#include "freenorm/views.h"

namespace freenorm {

// Multiplies each element by zero with the probability `rate`, and otherwise by 1 / (1 - rate).
//
// Philox4x32-10, with the seed as its key and (column / 8, row, 0, 0) as its counter, gives eight
// 16-bit numbers: the low half of each word, then the high half. Number `column % 8` belongs to the
// element, which is kept if that is at least `rate * 65536`, rounded to the nearest integer.
struct Dropout {
  float rate = 0;  // From 0 to 1.
  // In device memory, where it is read as the kernel runs. It may be null if `rate` is zero.
  const std::uint64_t* seed = nullptr;
};

// Enqueues a kernel that writes the factor of each element into a matrix of any dtype. No other
// call needs these, as each makes its own.
Status dropout_factors(const Dropout& dropout, const Matrix& factors, Stream stream);

}  // namespace freenorm
