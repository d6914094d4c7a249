// What every estimate of time is built from: a device's rates, and the fitted parameters.
//
// Estimates are in cycles of the SM's clock. They serve only to rank the ways to run one call.
#pragma once

#include <cmath>
#include <cstdint>

#include "host/cost/parameters.h"
#include "host/runtime/device_facts.h"

namespace freenorm::detail {

inline double real(std::int64_t number) { return static_cast<double>(number); }

// The time of activities that overlap: close to the longest, and more where they are alike.
template <class... Times>
double overlapped(Times... times) {
  return std::sqrt(std::sqrt(((times * times * times * times) + ...)));
}

// One SM's time for this many 16-bit multiplications, at the peak rate of its tensor cores.
constexpr double mma_time(double multiplications) { return multiplications / 2048; }

// A product of [m, k] by [k, n].
struct ProductShape {
  std::int64_t m;
  std::int64_t k;
  std::int64_t n;
  bool weight_transposed = false;  // The weight's rows in memory run along N.

  [[nodiscard]] double elements() const { return real(m) * real(n); }
  [[nodiscard]] double weight_bytes() const { return kOperandBytes * real(n) * real(k); }
  [[nodiscard]] std::int64_t weight_row_length() const { return weight_transposed ? n : k; }
};

struct CostModel {
  const DeviceFacts& device;
  const CostParameters& parameters = kFittedParameters;

  [[nodiscard]] double dram_time(double bytes) const {
    return bytes / (device.hardware.dram_bytes_per_cycle() * parameters.dram_efficiency);
  }

  // The share of a second read that comes from DRAM, once `bytes` have passed through L2.
  [[nodiscard]] double miss_rate(double bytes) const {
    const double fill = bytes / (parameters.l2_share * device.hardware.l2_bytes);
    return fill * fill / (fill * fill + 1);
  }

  // How much more it costs to move 16-bit rows of this length, if they straddle L2's lines. A
  // kernel may bear only a `share` of that further cost.
  [[nodiscard]] double straddling(std::int64_t row_length, double share = 1) const {
    constexpr int kSectorBytes = 32;
    const std::int64_t bytes = row_length * kOperandBytes;
    if (bytes % kLineBytes == 0) {
      return 1;
    }
    return 1 +
           share * ((bytes % kSectorBytes == 0 ? parameters.on_sector : parameters.off_sector) - 1);
  }

  // The time of a streaming kernel that reads and writes `bytes`. Its neighbours in the stream move
  // the same bytes, so a small pass finds them in L2.
  [[nodiscard]] double pass_time(double bytes) const {
    return parameters.launch +
           overlapped(dram_time(bytes * miss_rate(bytes)),
                      parameters.pass_line * bytes / kLineBytes / device.sm_count);
  }
};

}  // namespace freenorm::detail
