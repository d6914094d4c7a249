// What the cost models are built from.
//
// Their terms follow the kernels' structure. Their constants are least-squares fits of log time,
// over the candidates at random shapes on an H200. benchmarks/planner.py shows how well they
// choose. All times are in microseconds.
#pragma once

#include <cmath>
#include <cstdint>

#include "gemm/tile_shape.h"

namespace freenorm::detail {

// The time of activities that overlap: close to the longest, and more where they are alike.
template <class... Times>
double overlapped(Times... times) {
  return std::sqrt(std::sqrt(((times * times * times * times) + ...)));
}

// How much dearer rows are to move when they do not start on a cache line.
struct Straddling {
  double on_sector;
  double off_sector;

  [[nodiscard]] double factor(std::int64_t columns) const {
    return columns % 64 == 0 ? 1 : columns % 16 == 0 ? on_sector : off_sector;
  }
};

// Our kernels must not lose to cuBLASLt, so they have to win by more than the estimates tend to
// err. The estimates err most where rows straddle cache lines. Each member is a share of the time
// to beat.
struct Margin {
  double on_lines;
  double straddling;

  [[nodiscard]] double at(std::int64_t k, std::int64_t n) const {
    return k % 64 == 0 && n % 64 == 0 ? on_lines : straddling;
  }
};

// The estimates also err where many CTAs share one narrow weight. This share caps a Margin.
inline double narrow_margin(std::int64_t m, std::int64_t n) {
  return m >= 1024 && n < 256 ? 0.72 : 1;
}

// The share of a second read that comes from DRAM, once `bytes` have passed through L2.
inline double miss_rate(double bytes, double bytes_at_half) {
  return bytes * bytes / (bytes * bytes + bytes_at_half * bytes_at_half);
}

inline double real(std::int64_t number) { return static_cast<double>(number); }

// A tile's area, relative to the largest tile's.
inline double area(TileShape tile) { return tile.rows * tile.columns / (128.0 * 256.0); }

// A lower bound on the flops of cuBLASLt's tiles, with their padding.
inline double padded_flops(std::int64_t m, std::int64_t k, std::int64_t n) {
  return 2 * real(round_up<std::int64_t>(m, 64)) * real(round_up<std::int64_t>(n, 64)) * real(k);
}

}  // namespace freenorm::detail
