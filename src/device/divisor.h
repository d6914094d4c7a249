// Division by a number that only the host knows, in 2 instructions in place of about 30.
#pragma once

#include <bit>
#include <cstdint>

#include "device/portable.h"

namespace freenorm::detail {

// The reciprocal is rounded up, and has enough bits that no int reaches the next whole quotient.
class Divisor {
 public:
  // `value` is positive.
  explicit Divisor(int value = 1)
      : shift_(31 + static_cast<int>(std::bit_width(static_cast<unsigned>(value) - 1))),
        reciprocal_(static_cast<std::uint32_t>(((std::int64_t{1} << shift_) - 1) / value + 1)) {}

  // `dividend` is not negative.
  friend FREENORM_HOST_DEVICE int operator/(int dividend, Divisor divisor) {
    const std::uint64_t wide = static_cast<std::uint32_t>(dividend);
    return static_cast<int>(wide * divisor.reciprocal_ >> divisor.shift_);
  }

 private:
  int shift_;
  std::uint32_t reciprocal_;
};

}  // namespace freenorm::detail
