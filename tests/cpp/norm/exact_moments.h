// The moments of a row in fp64, by two passes: what the tests compare with.
#pragma once

#include <span>

namespace freenorm::detail {

struct ExactMoments {
  double count = 0;
  double mean = 0;
  double m2 = 0;
};

inline ExactMoments exact_moments(std::span<const float> values) {
  ExactMoments exact{.count = static_cast<double>(values.size())};
  for (const float value : values) {
    exact.mean += value / exact.count;
  }
  for (const float value : values) {
    exact.m2 += (value - exact.mean) * (value - exact.mean);
  }
  return exact;
}

}  // namespace freenorm::detail
