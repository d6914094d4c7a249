// Random extents, with as many small ones as large.
#pragma once

#include <cmath>
#include <cstdint>
#include <random>

namespace freenorm::detail {

// From 1 to 2^bits.
inline std::int64_t log_uniform(double bits, std::mt19937& random) {
  return static_cast<std::int64_t>(std::exp2(std::uniform_real_distribution(0.0, bits)(random)));
}

}  // namespace freenorm::detail
