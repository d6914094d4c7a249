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

FREENORM_HOST_DEVICE PhiloxWords philox(PhiloxWords counter, std::uint64_t key) {
  constexpr int kRounds = 10;
  constexpr std::uint64_t kMultipliers[] = {0xD2511F53, 0xCD9E8D57};
  constexpr std::uint32_t kKeySteps[] = {0x9E3779B9, 0xBB67AE85};
  const auto low = [](std::uint64_t both) { return static_cast<std::uint32_t>(both); };
  for (std::uint32_t round = 0; round < kRounds; ++round) {
    const std::uint64_t first = kMultipliers[0] * counter.at[0];
    const std::uint64_t second = kMultipliers[1] * counter.at[2];
    counter = {low(second >> 32) ^ counter.at[1] ^ (low(key) + round * kKeySteps[0]), low(second),
               low(first >> 32) ^ counter.at[3] ^ (low(key >> 32) + round * kKeySteps[1]),
               low(first)};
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
  return {.seed = dropout.seed,
          .threshold = static_cast<std::uint32_t>(std::nearbyint(dropout.rate * 65536)),
          .kept_factor = dropout.rate < 1 ? 1 / (1 - dropout.rate) : 0};
}

}  // namespace freenorm::detail
