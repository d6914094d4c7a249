// Dropout's factors, written from the description in freenorm/dropout.h and sharing no code with
// the kernels.
#pragma once

#include <array>
#include <cmath>
#include <cstdint>

namespace freenorm {

using PhiloxBlock = std::array<std::uint32_t, 4>;

inline PhiloxBlock exact_philox(PhiloxBlock block, std::uint64_t seed) {
  std::array key{static_cast<std::uint32_t>(seed), static_cast<std::uint32_t>(seed >> 32)};
  for (int round = 0; round < 10; ++round) {
    const auto [a, b, c, d] = block;
    const auto high = [](std::uint64_t x, std::uint64_t y) {
      return static_cast<std::uint32_t>(x * y >> 32);
    };
    block = {high(c, 0xCD9E8D57) ^ b ^ key[0], c * 0xCD9E8D57U, high(a, 0xD2511F53) ^ d ^ key[1],
             a * 0xD2511F53U};
    key = {key[0] + 0x9E3779B9U, key[1] + 0xBB67AE85U};
  }
  return block;
}

inline double exact_dropout_factor(float rate, std::uint64_t seed, std::uint32_t row,
                                   std::uint32_t column) {
  const std::uint32_t word = exact_philox({column / 8, row, 0, 0}, seed)[column % 8 / 2];
  const std::uint32_t number = column % 2 == 0 ? word % 65536 : word / 65536;
  return number >= std::nearbyint(rate * 65536.0) ? 1 / (1.0 - rate) : 0;
}

}  // namespace freenorm
