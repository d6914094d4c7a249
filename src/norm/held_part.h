// How part of a row waits in fp16 for the statistics of the whole row, and is then normalized.
#pragma once

#include <cstdint>
#include <cstring>

#include "norm/moments.h"

namespace freenorm::detail {

FREENORM_HOST_DEVICE float power_of_two(int exponent) {
  const auto bits = static_cast<std::uint32_t>(exponent + 127) << 23;
  float value = 0;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

// Returns an exponent such that `value`, which is not negative, is less than 2 to that power.
FREENORM_HOST_DEVICE int exponent_above(float value) {
  std::uint32_t bits = 0;
  std::memcpy(&bits, &value, sizeof bits);
  return static_cast<int>(bits >> 23 & 0xFF) - 126;
}

// Turns a held value into a normalized one.
struct Correction {
  float scale;
  float shift;

  FREENORM_HOST_DEVICE float operator()(float held) const { return fmaf(held, scale, shift); }
};

// Each value is held as `(value - pivot) * 2^exponent()`.
//
// The tensor cores wait while a tile is measured, so it is first measured and packed as it is, in
// one pass. The sums then show whether that was safe: a part is plain if its mean is within a
// standard deviation of the pivot, so that m2 loses at most one bit to cancellation, and if fp16
// has the range for it. Any other part is measured and packed again, around its mean and scaled.
struct HeldPart {
  float count = 0;
  float pivot = 0;
  // `sum` and `squares` are sums of `value - pivot` and of its square. RMSNorm leaves `sum` and the
  // pivot at zero.
  float sum = 0;
  float squares = 0;

  [[nodiscard]] FREENORM_HOST_DEVICE bool is_plain() const {
    const bool fits = fits_fp16();  // Computed ahead of the &&, which then needs no branch.
    return is_centered() && fits;
  }

  [[nodiscard]] FREENORM_HOST_DEVICE float better_pivot() const {
    return is_centered() ? pivot : pivot + divide_by_count(sum, count);
  }

  // No value exceeds sqrt(squares), so this exponent puts all values below 2^15. It rounds nothing.
  [[nodiscard]] FREENORM_HOST_DEVICE int exponent() const {
    return fits_fp16() ? 0 : 15 - ((exponent_above(squares) + 1) >> 1);
  }

  [[nodiscard]] FREENORM_HOST_DEVICE Moments moments() const {
    return moments_around(pivot, count, sum, squares);
  }

  [[nodiscard]] FREENORM_HOST_DEVICE Correction correction(Moments row, float eps) const {
    const float row_rstd = rstd(row, eps);
    return {row_rstd * power_of_two(-exponent()), (pivot - row.mean) * row_rstd};
  }

 private:
  // mean^2 <= variance, with both sides expanded.
  [[nodiscard]] FREENORM_HOST_DEVICE bool is_centered() const {
    return 2 * divide_by_count(sum, count) * sum <= squares;
  }

  // Whether fp16 has the range: nothing overflows, and among 256 values, underflow costs less than
  // 2^-17 of their rms.
  [[nodiscard]] FREENORM_HOST_DEVICE bool fits_fp16() const {
    return (squares == 0) | ((0x1p-8F <= squares) & (squares <= 0x1p30F));
  }
};

}  // namespace freenorm::detail
