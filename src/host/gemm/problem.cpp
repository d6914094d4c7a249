// What the fused kernels require of a call.
#include "host/gemm/problem.h"

#include "device/layout.h"

namespace freenorm::detail {
namespace {

template <class View>
int element_bytes(const std::optional<View>& view) {
  return view ? size_of(view->dtype) : 0;
}

constexpr const char* kMisaligned =
    "the fused kernels need every row to start at a multiple of 16 bytes";

constexpr const char* kEmptyK = "there is nothing to multiply";
constexpr const char* kMixedLayouts = "the fused kernels need all the weights in one layout";
constexpr const char* kTooManyWeights =
    "the fused kernels take up to 8 weights, with as many rows in all as one may have";

template <class View>
bool is_mappable(const std::optional<View>& view) {
  return !view || suits_tensor_map(*view);
}

template <class View>
bool has_dtype(const std::optional<View>& view, DType dtype) {
  return !view || view->dtype == dtype;
}

bool has_aligned_vectors(const Norm& norm) {
  return suits_chunks(norm.weight) && suits_chunks(norm.bias);
}

const char* why_weight_unsupported(const ConstMatrix& weight) {
  if (weight.columns == 0) {
    return kEmptyK;
  }
  if (weight.columns % 8 != 0 || weight.rows % 8 != 0) {
    return "the fused kernels need K and N to be multiples of 8";
  }
  return suits_tensor_map(as_stored(weight)) ? nullptr : kMisaligned;
}

const char* why_unsupported(const Linear& linear, const Linear& first) {
  if (const char* unsupported_reason = why_weight_unsupported(linear.weight)) {
    return unsupported_reason;
  }
  if (is_row_major(linear.weight) != is_row_major(first.weight)) {
    return kMixedLayouts;
  }
  if (first.output.dtype == DType::kFloat32) {
    return "our GEMMs write only bf16 and fp16";
  }
  const bool is_aligned = suits_tensor_map(linear.output) && is_mappable(linear.preactivation) &&
                          suits_chunks(linear.bias) && suits_chunks(linear.terms);
  return is_aligned ? nullptr : kMisaligned;
}

// The empty output of a gate's second linear passes, as does the temporary that stands for it.
bool cublas_can_write(const Linear& linear, const std::optional<ConstMatrix>& residual) {
  const DType dtype = residual ? linear.output.dtype : linear.weight.dtype;
  const Matrix product = linear.preactivation.value_or(linear.output);
  const bool can_add_bias = !linear.bias || (linear.bias->dtype == dtype &&
                                             is_aligned(*linear.bias) && has_aligned_rows(product));
  const bool can_add_residual = !residual || (residual->dtype == dtype && suits_cublas(*residual) &&
                                              has_aligned_rows(*residual));
  return can_add_bias && can_add_residual && !linear.terms && linear.weight.columns > 0 &&
         suits_cublas(product);
}

const char* why_residual_unsupported(const std::optional<ConstMatrix>& residual, DType dtype) {
  if (!has_dtype(residual, dtype) && !has_dtype(residual, DType::kFloat32)) {
    return "the fused kernels need the residual in x's dtype or in fp32";
  }
  return is_mappable(residual) ? nullptr : kMisaligned;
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
          .saves_normalized = arguments.normalized.has_value()};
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
      .has_gain = arguments.norm.weight.has_value(),
      .weight_transposed = is_row_major(arguments.linears.front().weight)};
}

NormLinearProblem problem_of(const NormLinearArguments& arguments) {
  const Norm& norm = arguments.norm;
  const bool subtracts_mean = norm.kind == NormKind::kLayer && !arguments.skips_norm;
  const Linear& first = arguments.linears.front();
  const bool needs_fold = !first.terms && (subtracts_mean || norm.weight || norm.bias);
  NormLinearProblem problem{
      .m = arguments.x.rows,
      .k = arguments.x.columns,
      .x_element_bytes = size_of(arguments.x.dtype),
      .subtracts_mean = subtracts_mean,
      .only_scales = !subtracts_mean && !norm.bias && first.weight.dtype == DType::kBFloat16,
      .needs_fold = needs_fold,
      .splits_norm = subtracts_mean && first.terms && arguments.x.columns > 0 &&
                     arguments.x.dtype != DType::kFloat32,
      .has_terms = subtracts_mean || norm.bias || first.terms ||
                   (needs_fold && first.weight.dtype == DType::kFloat16),
      .second_pass = arguments.activation == Activation::kNone || arguments.is_gated
                         ? SecondPass::kNone
                         : SecondPass::kInPlace,
      .unsupported_reason = why_residual_unsupported(arguments.residual, first.weight.dtype),
      .skips_norm = arguments.skips_norm,
      .is_gated = arguments.is_gated,
      .saves_preactivations = first.preactivation.has_value()};

  const Linear* leader = nullptr;
  for (const Linear& linear : arguments.linears) {
    if (linear.weight.rows == 0) {
      continue;
    }
    leader = leader == nullptr ? &linear : leader;
    problem.weights_transposed = !is_row_major(leader->weight);
    problem.suits_cublas &= suits_cublas(as_stored(linear.weight));
    problem.widths.push_back(linear.weight.rows);
    problem.has_terms |= linear.bias.has_value();
    if (!cublas_can_write(linear, arguments.residual)) {
      problem.second_pass = SecondPass::kFromFp32;
    }
    if (problem.unsupported_reason == nullptr) {
      problem.unsupported_reason = why_unsupported(linear, *leader);
    }
  }
  if (problem.widths.size() > kMaxLinears || problem.n() > kMaxExtent) {
    problem.unsupported_reason = kTooManyWeights;
  }

  if (arguments.x.dtype != first.weight.dtype) {
    problem.x_unsupported_reason =
        "x must be normalized before it is rounded to the weights' dtype";
  } else if (!suits_tensor_map(arguments.x) || !has_aligned_vectors(norm)) {
    problem.x_unsupported_reason = kMisaligned;
  }
  if (arguments.skips_norm) {  // Without a norm, the GEMM reads x itself.
    problem.unsupported_reason = problem.unsupported_reason != nullptr
                                     ? problem.unsupported_reason
                                     : problem.x_unsupported_reason;
    problem.suits_cublas &= suits_cublas(arguments.x);
  }
  return problem;
}

ActivationBackwardProblem problem_of(const LinearActivationBackwardArguments& arguments) {
  const auto& [grad_output, weight] = arguments.down;
  ActivationBackwardProblem problem{
      {.m = grad_output.rows,
       .k = weight.rows,
       .suits_cublas = suits_cublas(grad_output) && suits_cublas(as_stored(weight)) &&
                       suits_cublas(arguments.up.grad),
       .second_pass = SecondPass::kInPlace,
       .unsupported_reason = why_weight_unsupported(weight.transposed()),
       .skips_norm = true}};
  if (weight.columns > 0) {
    problem.gemm.widths = {weight.columns};
  }
  bool is_aligned = suits_tensor_map(grad_output);
  for (const auto& projection : {std::optional(arguments.up), arguments.gate}) {
    if (projection) {
      is_aligned &=
          suits_tensor_map(projection->preactivation) && suits_tensor_map(projection->grad);
      problem.bias_gradients += projection->grad_bias ? 1 : 0;
    }
  }
  if (problem.gemm.unsupported_reason == nullptr && !is_aligned) {
    problem.gemm.unsupported_reason = kMisaligned;
  }
  return problem;
}

const char* why_fold_unsupported(const FoldArguments& arguments) {
  if (const char* unsupported_reason = why_weight_unsupported(arguments.weight)) {
    return unsupported_reason;
  }
  return has_aligned_vectors(arguments.norm) ? why_weight_unsupported(arguments.folded_weight)
                                             : kMisaligned;
}

}  // namespace freenorm::detail
