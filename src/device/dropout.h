// The mask of include/freenorm/dropout.h.
//
// Philox4x32-10 is from Salmon, Moraes, Dror and Shaw, "Parallel random numbers: as easy as 1, 2,
// 3" (SC 2011).
#pragma once

#include <cmath>
#include <cstdint>

#include "device/portable.h"
#include "freenorm/dropout.h"

namespace freenorm::detail {

struct PhiloxWords {
  std::uint32_t at[4];
};

// Given a product of 64 bits, nvcc would spend an addition on the factors' upper halves.
FREENORM_HOST_DEVICE std::uint32_t high_product(std::uint32_t a, std::uint32_t b) {
#ifdef __CUDA_ARCH__
  return __umulhi(a, b);
#else
  return static_cast<std::uint32_t>(std::uint64_t{a} * b >> 32);
#endif
}

FREENORM_HOST_DEVICE PhiloxWords philox(PhiloxWords counter, std::uint64_t key) {
  constexpr int kRounds = 10;
  constexpr std::uint32_t kMultipliers[] = {0xD2511F53, 0xCD9E8D57};
  constexpr std::uint32_t kKeySteps[] = {0x9E3779B9, 0xBB67AE85};
  const auto low = [](std::uint64_t both) { return static_cast<std::uint32_t>(both); };
  for (std::uint32_t round = 0; round < kRounds; ++round) {
    const auto [first, second, third, fourth] = counter.at;
    counter = {
        high_product(kMultipliers[1], third) ^ second ^ (low(key) + round * kKeySteps[0]),
        kMultipliers[1] * third,
        high_product(kMultipliers[0], first) ^ fourth ^ (low(key >> 32) + round * kKeySteps[1]),
        kMultipliers[0] * first};
  }
  return counter;
}

// The columns that share one call of the generator.
inline constexpr int kDropoutColumns = 8;

struct DropoutParams {
  const std::uint64_t* seed = nullptr;  // Null if there is no dropout.
  std::uint32_t threshold = 0;          // An element is kept if its number is at least this.
  float kept_factor = 1;

  [[nodiscard]] FREENORM_HOST_DEVICE bool is_present() const { return seed != nullptr; }

  // Bit i says whether column `kDropoutColumns * run + i` is kept. `key` is the seed's value.
  [[nodiscard]] FREENORM_HOST_DEVICE std::uint32_t kept_bits(std::uint64_t key, std::uint32_t row,
                                                             std::uint32_t run) const {
    const PhiloxWords words = philox({run, row, 0, 0}, key);
    std::uint32_t bits = 0;
    for (int i = 0; i < kDropoutColumns; ++i) {
      bits |= (words.at[i / 2] >> i % 2 * 16 & 0xFFFF) >= threshold ? 1U << i : 0;
    }
    return bits;
  }
};

inline DropoutParams lower(const Dropout& dropout) {
  if (dropout.rate == 0) {
    return {};
  }
  constexpr std::uint32_t kNumbers = 65536;
  const auto threshold = static_cast<std::uint32_t>(std::nearbyint(dropout.rate * kNumbers));
  return {.seed = dropout.seed,
          .threshold = threshold,
          .kept_factor = threshold < kNumbers ? 1 / (1 - dropout.rate) : 0};
}

}  // namespace freenorm::detail
