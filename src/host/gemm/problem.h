// A call, reduced to what decides its plan.
#pragma once

#include <cstdint>
#include <numeric>
#include <vector>

#include "device/linear_table.h"
#include "freenorm/backward.h"
#include "freenorm/linear_norm.h"
#include "freenorm/norm_linear.h"

namespace freenorm::detail {

// The problem of linear_norm or of its backward, whose GEMMs both make whole rows.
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
  bool has_gain = false;           // Matters only in the backward pass.
  bool weight_transposed = false;  // The weight's rows in memory run along N.
  // No fused kernel writes an fp32 output. The kernel writes the normalized rows, and a second pass
  // does the rest.
  bool has_fp32_output = false;
  bool saves_normalized = false;  // If not, the normalized rows need room in the workspace.

  [[nodiscard]] bool empty() const { return m == 0 || n == 0; }

  bool operator==(const LinearNormProblem&) const = default;
};

// What cuBLASLt leaves undone of a bias, a residual and an activation.
enum class SecondPass : std::uint8_t {
  kNone,
  kInPlace,   // The pass applies the activation.
  kFromFp32,  // The pass applies all three to an fp32 product, so that nothing is rounded early.
};

struct NormLinearProblem {
  std::int64_t m = 0;
  std::int64_t k = 0;
  std::vector<std::int64_t> widths = {};  // The N of each linear that has any outputs.
  int x_element_bytes = 2;
  bool weights_transposed = false;
  bool suits_cublas = true;
  bool subtracts_mean = false;
  // The norm only scales rows and columns, and the dtype has the range to do so in either order.
  bool only_scales = false;
  bool needs_fold = false;   // The lazy path must fold the weights first.
  bool splits_norm = false;  // The decode and unfused paths apply a SplitNorm.
  // Whether the lazy path's epilogue does more than scale rows, with or without a fold.
  bool has_terms = false;
  SecondPass second_pass = SecondPass::kNone;
  const char* unsupported_reason =
      nullptr;  // Why none of our GEMMs can take the linears, if none can.
  // Why none of our GEMMs can take x before it has been normalized, if none can.
  const char* x_unsupported_reason = nullptr;
  bool skips_norm = false;
  bool is_gated = false;
  bool saves_preactivations = false;

  // A gate's two linears have half of each tile.
  [[nodiscard]] LinearTable gemm_columns(int tile_columns) const {
    return is_gated ? LinearTable({widths.data(), 1}, tile_columns / 2)
                    : LinearTable(widths, tile_columns);
  }
  [[nodiscard]] std::int64_t n() const { return std::reduce(widths.begin(), widths.end()); }
  [[nodiscard]] bool empty() const { return m == 0 || widths.empty(); }

  bool operator==(const NormLinearProblem&) const = default;
};

struct ActivationBackwardProblem {
  NormLinearProblem gemm;  // The GEMM, as a norm_linear that skips the norm.
  int bias_gradients = 0;

  // With no rows, there are still the biases' gradients to clear.
  [[nodiscard]] bool empty() const { return gemm.widths.empty(); }

  bool operator==(const ActivationBackwardProblem&) const = default;
};

LinearNormProblem problem_of(const LinearNormArguments& arguments);
LinearNormProblem problem_of(const LinearNormBackwardArguments& arguments);
NormLinearProblem problem_of(const NormLinearArguments& arguments);
ActivationBackwardProblem problem_of(const LinearActivationBackwardArguments& arguments);

// Why the fold kernel cannot take these arguments, or null if it can.
const char* why_fold_unsupported(const FoldArguments& arguments);

}  // namespace freenorm::detail
