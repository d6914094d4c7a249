// What the fused kernels require of linear_norm and of its backward.
#include "host/linear_norm/problem.h"

#include "device/linear_table.h"
#include "host/gemm/requirements.h"

namespace freenorm::detail {
namespace {

template <class View>
int element_bytes(const std::optional<View>& view) {
  return view ? size_of(view->dtype) : 0;
}

const char* why_fusion_unsupported(const LinearNormArguments& arguments) {
  const DType dtype = arguments.x.dtype;
  const auto stream_is = [&](DType wanted) {
    return has_dtype(arguments.residual, wanted) && has_dtype(arguments.sum, wanted) &&
           has_dtype(arguments.sum_copy, wanted);
  };
  if (const char* unsupported_reason = why_weight_unsupported(arguments.weight)) {
    return unsupported_reason;
  }
  if (!suits_tensor_map(arguments.x) || !suits_tensor_map(arguments.output) ||
      !is_mappable(arguments.residual) || !is_mappable(arguments.post_residual) ||
      !is_mappable(arguments.sum) || !is_mappable(arguments.sum_copy) ||
      !is_mappable(arguments.normalized)) {
    return kMisaligned;
  }
  if (!stream_is(dtype) && !stream_is(DType::kFloat32)) {
    return "the fused kernels need the residual and the sum both in x's dtype or both in fp32";
  }
  if (arguments.output.dtype == dtype && !has_dtype(arguments.post_residual, dtype)) {
    return "the fused kernels need post_residual in x's dtype";
  }
  if (arguments.output.dtype != dtype && !stream_is(dtype)) {
    return "the fused kernels would round the norm of an fp32 sum";
  }
  if (!has_dtype(arguments.normalized, dtype)) {
    return "the fused kernels need normalized in x's dtype";
  }
  return nullptr;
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

}  // namespace

LinearNormProblem problem_of(const LinearNormArguments& arguments) {
  return {.m = arguments.x.rows,
          .k = arguments.x.columns,
          .n = arguments.weight.rows,
          .stream_bytes = element_bytes(arguments.residual) + element_bytes(arguments.sum) +
                          element_bytes(arguments.sum_copy),
          .addend_bytes = element_bytes(arguments.post_residual) +
                          element_bytes(arguments.normalized) + size_of(arguments.output.dtype) - 2,
          .unsupported_reason = why_fusion_unsupported(arguments),
          .weight_transposed = !is_row_major(arguments.weight),
          .has_fp32_output = arguments.output.dtype == DType::kFloat32,
          .saves_normalized = arguments.normalized.has_value(),
          .dtype = arguments.x.dtype};
}

LinearNormProblem problem_of(const LinearNormBackwardArguments& arguments) {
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
      .dtype = arguments.linears.front().weight.dtype};
}

}  // namespace freenorm::detail
