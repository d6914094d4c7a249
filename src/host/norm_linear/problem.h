// A call of norm_linear, reduced to what decides its plan.
#pragma once

#include <cstdint>
#include <numeric>
#include <vector>

#include "device/linear_table.h"
#include "freenorm/norm_linear.h"
#include "host/heads/planner.h"

namespace freenorm::detail {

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
  // Why none of our GEMMs can take the linears, if none can.
  const char* unsupported_reason = nullptr;
  // Why none of our GEMMs can take x before it has been normalized, if none can.
  const char* x_unsupported_reason = nullptr;
  bool skips_norm = false;
  bool is_gated = false;
  bool saves_preactivations = false;
  bool adds_residual = false;
  Activation activation = Activation::kNone;
  DType dtype = DType::kBFloat16;  // The dtype of the weights.
  std::optional<HeadsProblem> heads = {};

  // Whether cuBLASLt leaves a linear's product in fp32. In fp16, a head that is still to be
  // normalized might overflow.
  [[nodiscard]] bool has_fp32_product(bool has_heads) const {
    return second_pass == SecondPass::kFromFp32 ||
           (has_heads && heads && heads->has_norm && dtype == DType::kFloat16);
  }

  // A gate's two linears have half of each tile.
  [[nodiscard]] LinearTable gemm_columns(int tile_columns) const {
    return is_gated ? LinearTable({widths.data(), 1}, tile_columns / 2)
                    : LinearTable(widths, tile_columns);
  }
  [[nodiscard]] std::int64_t n() const { return std::reduce(widths.begin(), widths.end()); }
  [[nodiscard]] bool empty() const { return m == 0 || widths.empty(); }

  bool operator==(const NormLinearProblem&) const = default;
};

NormLinearProblem problem_of(const NormLinearArguments& arguments);

// Why the fold kernel cannot take these arguments, or null if it can.
const char* why_fold_unsupported(const FoldArguments& arguments);

}  // namespace freenorm::detail
