// What the fused kernels require of linear_norm and of its backward.
#include "host/linear_norm/problem.h"

#include <algorithm>

#include "device/linear_table.h"
#include "gemm/tile_shape.h"
#include "host/gemm/requirements.h"

namespace freenorm::detail {
namespace {

template <class View>
int element_bytes(const std::optional<View>& view) {
  return view ? size_of(view->dtype) : 0;
}

bool needs_block(const LinearNormArguments& arguments) {
  return is_present(arguments.branch) || arguments.branch_saves.rows ||
         is_present(arguments.sample_affine) || arguments.output_copy || arguments.skips_norm ||
         arguments.output.dtype == DType::kFloat32;
}

const char* why_block_unsupported(const LinearNormArguments& arguments) {
  const DType dtype = arguments.x.dtype;
  const std::int64_t m = arguments.x.rows;
  if (m > 0 && sample_rows(arguments).per_sample < std::min<std::int64_t>(m, kBlockTileRows)) {
    return "the fused kernels need at least 128 rows in a sample";
  }
  if (!has_dtype(arguments.branch_saves.rows, dtype)) {
    return "the fused kernels need branch_saves.rows in x's dtype";
  }
  if (arguments.skips_norm) {
    return nullptr;
  }
  const auto [narrow, fp32] = norm_outputs(arguments);
  if (arguments.output_copy && !(narrow && fp32 && narrow->dtype == dtype)) {
    return "the fused kernels need one of output and output_copy in x's dtype, and one in fp32";
  }
  if (arguments.post_residual && (narrow || arguments.post_residual->dtype != DType::kFloat32)) {
    return "with an fp32 output or a block's options, the fused kernels need post_residual and the "
           "output in fp32";
  }
  return nullptr;
}

const char* why_fusion_unsupported(const LinearNormArguments& arguments) {
  const DType dtype = arguments.x.dtype;
  const auto stream_is = [&](DType wanted) {
    return has_dtype(arguments.residual, wanted) && has_dtype(arguments.sum, wanted) &&
           has_dtype(arguments.sum_copy, wanted) &&
           (!arguments.skips_norm || arguments.output.dtype == wanted);
  };
  if (const char* unsupported_reason = why_weight_unsupported(arguments.weight)) {
    return unsupported_reason;
  }
  if (!suits_tensor_map(arguments.x) || !suits_tensor_map(arguments.output) ||
      !is_mappable(arguments.residual) || !is_mappable(arguments.post_residual) ||
      !is_mappable(arguments.sum) || !is_mappable(arguments.sum_copy) ||
      !is_mappable(arguments.normalized) || !is_mappable(arguments.output_copy) ||
      !is_mappable(arguments.branch_saves.rows)) {
    return kMisaligned;
  }
  if (!stream_is(dtype) && !stream_is(DType::kFloat32)) {
    return "the fused kernels need the residual and the sum both in x's dtype or both in fp32";
  }
  if (!has_dtype(arguments.normalized, dtype)) {
    return "the fused kernels need normalized in x's dtype";
  }
  if (needs_block(arguments)) {
    return why_block_unsupported(arguments);
  }
  return has_dtype(arguments.post_residual, dtype)
             ? nullptr
             : "the fused kernels need post_residual in x's dtype";
}

BlockOptions block_options(const LinearNormArguments& arguments) {
  const NormOutputs outputs = norm_outputs(arguments);
  return {.has_norm = !arguments.skips_norm,
          .has_branch_norm = arguments.branch.norm.has_value(),
          .has_dropout = arguments.branch.dropout.rate > 0,
          .has_scale = arguments.branch.scale.has_value(),
          .has_fp32_output = outputs.fp32.has_value(),
          .has_16_bit_output = outputs.narrow.has_value()};
}

// Linears without outputs add nothing, and are left out.
const char* why_unsupported(std::span<const LinearGradient> linears) {
  const ConstMatrix* leader = nullptr;
  int count = 0;
  for (const auto& [grad_output, weight] : linears) {
    if (weight.rows == 0) {
      continue;
    }
    leader = count++ == 0 ? &weight : leader;
    if (const char* unsupported_reason = why_weight_unsupported(weight)) {
      return unsupported_reason;
    }
    if (is_row_major(weight) != is_row_major(*leader)) {
      return kMixedLayouts;
    }
    if (!suits_tensor_map(grad_output)) {
      return kMisaligned;
    }
  }
  return count == 0 ? kEmptyK : count > kMaxLinears ? kTooManyWeights : nullptr;
}

const char* why_fusion_unsupported(const LinearNormBackwardArguments& arguments) {
  const DType dtype = arguments.linears.front().weight.dtype;
  const DType result = arguments.grad_input.dtype;
  if (const char* unsupported_reason = why_unsupported(arguments.linears)) {
    return unsupported_reason;
  }
  if (!suits_tensor_map(arguments.normalized) || !suits_tensor_map(arguments.grad_input) ||
      !is_mappable(arguments.grad_sum)) {
    return kMisaligned;
  }
  if (arguments.normalized.dtype != dtype) {
    return "the fused kernels need normalized in the weight's dtype";
  }
  if ((result != dtype && result != DType::kFloat32) || !has_dtype(arguments.grad_sum, result)) {
    return "the fused kernels need grad_sum and the result both in the weight's dtype or in fp32";
  }
  return nullptr;
}

std::optional<Matrix> if_it_holds_a_product(const std::optional<Matrix>& result) {
  const bool suits = result && result->dtype == DType::kBFloat16 && has_aligned_rows(*result) &&
                     suits_cublas(*result);
  return suits ? result : std::nullopt;
}

template <class Arguments>
UnfusedProduct product_of(const Arguments& arguments, bool may_round) {
  if (!may_round) {
    return UnfusedProduct::kFp32;
  }
  return product_holder(arguments) ? UnfusedProduct::kInResult : UnfusedProduct::kRounded;
}

// As in PyTorch, the bias comes before the rounding.
bool may_round_product(const LinearNormArguments& arguments) {
  const auto& bias = arguments.bias;
  return arguments.x.dtype == DType::kBFloat16 &&
         (!bias ||
          (bias->dtype == DType::kBFloat16 && is_aligned(*bias) && arguments.x.columns > 0));
}

}  // namespace

// The streaming kernels write these last, and each element where they read it.
std::optional<Matrix> product_holder(const LinearNormArguments& arguments) {
  const std::optional<Matrix> output = if_it_holds_a_product(arguments.output);
  return output ? output : if_it_holds_a_product(arguments.output_copy);
}

std::optional<Matrix> product_holder(const LinearNormBackwardArguments& arguments) {
  return if_it_holds_a_product(arguments.grad_input);
}

NormOutputs norm_outputs(const LinearNormArguments& arguments) {
  NormOutputs outputs;
  for (const auto& output : {std::optional(arguments.output), arguments.output_copy}) {
    if (output && !arguments.skips_norm) {
      (output->dtype == DType::kFloat32 ? outputs.fp32 : outputs.narrow) = output;
    }
  }
  return outputs;
}

SampleRows sample_rows(const LinearNormArguments& arguments) {
  std::int64_t samples = 1;
  for (const auto& vectors :
       {arguments.branch.scale, arguments.sample_affine.weight, arguments.sample_affine.bias}) {
    samples = std::max(samples, vectors ? vectors->rows : 1);
  }
  return {static_cast<int>(arguments.x.rows), static_cast<int>(arguments.x.rows / samples)};
}

LinearNormProblem problem_of(const LinearNormArguments& arguments) {
  LinearNormProblem problem{
      .m = arguments.x.rows,
      .k = arguments.x.columns,
      .n = arguments.weight.rows,
      .stream_bytes = element_bytes(arguments.residual) + element_bytes(arguments.sum) +
                      element_bytes(arguments.sum_copy),
      .addend_bytes = element_bytes(arguments.post_residual) + element_bytes(arguments.normalized),
      .unsupported_reason = why_fusion_unsupported(arguments),
      .weight_transposed = !is_row_major(arguments.weight),
      .saves_normalized = arguments.normalized.has_value(),
      .dtype = arguments.x.dtype,
      .product = product_of(arguments, may_round_product(arguments))};
  if (needs_block(arguments)) {
    problem.block = block_options(arguments);
    // Of the outputs, only a norm's 16-bit one is stored in the epilogue steps.
    const int outputs = size_of(arguments.output.dtype) + element_bytes(arguments.output_copy);
    problem.stream_bytes += element_bytes(arguments.branch_saves.rows) +
                            element_bytes(arguments.post_residual) + outputs -
                            element_bytes(norm_outputs(arguments).narrow);
    problem.addend_bytes = element_bytes(arguments.normalized);
  }
  return problem;
}

LinearNormProblem problem_of(const LinearNormBackwardArguments& arguments) {
  const DType dtype = arguments.linears.front().weight.dtype;
  std::int64_t k = 0;
  for (const LinearGradient& linear : arguments.linears) {
    k += linear.weight.rows;
  }
  return {
      .m = arguments.normalized.rows,
      .k = k,
      .n = arguments.normalized.columns,
      .addend_bytes = size_of(arguments.normalized.dtype) + element_bytes(arguments.grad_sum) +
                      size_of(arguments.grad_input.dtype) - 2,
      .unsupported_reason = k > kMaxExtent ? kTooManyWeights : why_fusion_unsupported(arguments),
      .is_backward = true,
      .linears = static_cast<int>(arguments.linears.size()),
      .result_bytes = size_of(arguments.grad_input.dtype),
      .has_gain = arguments.norm.weight.has_value(),
      .corrects_rounding = arguments.corrects_rounding,
      .weight_transposed = is_row_major(arguments.linears.front().weight),
      .dtype = dtype,
      .product = product_of(arguments, dtype == DType::kBFloat16)};
}

}  // namespace freenorm::detail
