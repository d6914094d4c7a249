// A call, reduced to what decides its plan.
#pragma once

#include <cstdint>

#include "freenorm/linear_norm.h"

namespace freenorm::detail {

struct Problem {
  std::int64_t m = 0;
  std::int64_t k = 0;
  std::int64_t n = 0;
  // The bytes moved per output element by the residual and the sum, and by the post-residual.
  int stream_bytes = 0;
  int addend_bytes = 0;
  const char* obstacle = nullptr;  // Why no fused kernel can take the call, if none can.

  [[nodiscard]] bool empty() const { return m == 0 || n == 0; }
};

Problem problem_of(const LinearNormArguments& arguments);

}  // namespace freenorm::detail
