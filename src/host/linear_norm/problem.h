// A call of linear_norm or of its backward, reduced to what decides its plan.
#pragma once

#include <cstdint>

#include "freenorm/backward.h"
#include "freenorm/linear_norm.h"

namespace freenorm::detail {

// The GEMMs of both directions make whole rows.
struct LinearNormProblem {
  std::int64_t m = 0;
  std::int64_t k = 0;
  std::int64_t n = 0;
  // The bytes moved per output element by the residual and the sum, and by all else beyond a
  // 16-bit output.
  int stream_bytes = 0;
  int addend_bytes = 0;
  const char* unsupported_reason = nullptr;  // Why no fused kernel can take the call, if none can.
  bool is_backward = false;
  // These four matter only in the backward pass.
  int linears = 1;
  int result_bytes = 2;
  bool has_gain = false;
  bool corrects_rounding = false;
  bool weight_transposed = false;  // The weight's rows in memory run along N.
  // No fused kernel writes an fp32 output. The kernel writes the normalized rows, and a second pass
  // does the rest.
  bool has_fp32_output = false;
  bool saves_normalized = false;   // If not, the normalized rows need room in the workspace.
  DType dtype = DType::kBFloat16;  // The dtype of the GEMM's operands.

  [[nodiscard]] bool empty() const { return m == 0 || n == 0; }

  bool operator==(const LinearNormProblem&) const = default;
};

LinearNormProblem problem_of(const LinearNormArguments& arguments);
LinearNormProblem problem_of(const LinearNormBackwardArguments& arguments);

}  // namespace freenorm::detail
