// A call of linear_norm or of its backward, reduced to what decides its plan.
#pragma once

#include <cstdint>
#include <optional>

#include "freenorm/backward.h"
#include "freenorm/linear_norm.h"
#include "norm/branch_params.h"

namespace freenorm::detail {

// What the Block epilogue does for a call, beyond the work of PostNorm.
struct BlockOptions {
  bool has_norm = true;
  bool has_branch_norm = false;
  bool has_dropout = false;
  bool has_scale = false;
  bool has_fp32_output = false;  // That is the output of a norm, and not a sum.
  bool has_16_bit_output = true;

  bool operator==(const BlockOptions&) const = default;
};

// Where the unfused path leaves cuBLASLt's product for the streaming kernel.
enum class UnfusedProduct : std::uint8_t {
  kFp32,      // A temporary, since fp16 lacks the range, or cuBLASLt cannot add the bias.
  kRounded,   // A temporary in bf16, since every result is wider.
  kInResult,  // A result in bf16, which the streaming kernel then overwrites.
};

// The GEMMs of both directions make whole rows.
struct LinearNormProblem {
  std::int64_t m = 0;
  std::int64_t k = 0;
  std::int64_t n = 0;
  // The bytes moved per output element through the GEMM's pipeline, and by all else beyond a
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
  bool saves_normalized = false;
  std::optional<BlockOptions> block = {};  // Present if the call needs the Block epilogue.
  DType dtype = DType::kBFloat16;          // The dtype of the GEMM's operands.
  UnfusedProduct product = UnfusedProduct::kFp32;

  [[nodiscard]] DType product_dtype() const {
    return product == UnfusedProduct::kFp32 ? DType::kFloat32 : dtype;
  }
  [[nodiscard]] bool empty() const { return m == 0 || n == 0; }

  bool operator==(const LinearNormProblem&) const = default;
};

// The outputs of a call that has a norm, by their dtypes. Either may be absent.
struct NormOutputs {
  std::optional<Matrix> narrow;
  std::optional<Matrix> fp32;
};

NormOutputs norm_outputs(const LinearNormArguments& arguments);

// How the call's rows divide into its shortest samples. It has at least one row.
SampleRows sample_rows(const LinearNormArguments& arguments);

// The result that can hold the unfused path's product in bf16, if any can.
std::optional<Matrix> product_holder(const LinearNormArguments& arguments);
std::optional<Matrix> product_holder(const LinearNormBackwardArguments& arguments);

LinearNormProblem problem_of(const LinearNormArguments& arguments);
LinearNormProblem problem_of(const LinearNormBackwardArguments& arguments);

}  // namespace freenorm::detail
