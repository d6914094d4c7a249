// What the fused kernels and cuBLASLt require of norm_linear, and the fold kernel of fold.
#include "host/norm_linear/problem.h"

#include "decode/decode_shape.h"
#include "host/gemm/requirements.h"
#include "norm/branch_params.h"

namespace freenorm::detail {
namespace {

bool has_aligned_vectors(const Norm& norm) {
  return suits_chunks(norm.weight) && suits_chunks(norm.bias);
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

const char* why_x_unsupported(const NormLinearArguments& arguments) {
  if (arguments.x.dtype != arguments.linears.front().weight.dtype) {
    return "x must be normalized before it is rounded to the weights' dtype";
  }
  if (is_present(arguments.sample_affine)) {
    return "an affine for each sample cannot be folded into the weights";
  }
  if (arguments.heads && !arguments.skips_norm && arguments.x.rows > DecodeShape::kMaxRows) {
    return "the GEMM that transforms heads takes rows that are normalized already";
  }
  return suits_tensor_map(arguments.x) && has_aligned_vectors(arguments.norm) ? nullptr
                                                                              : kMisaligned;
}

// Completes the problem with the linears that have outputs.
void add_linears(NormLinearProblem& problem, const NormLinearArguments& arguments) {
  problem.widths.reserve(arguments.linears.size());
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
}

}  // namespace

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
      .saves_preactivations = first.preactivation.has_value(),
      .adds_residual = arguments.residual.has_value(),
      .activation = arguments.activation,
      .dtype = first.weight.dtype,
      .heads = heads_problem_of(arguments)};

  add_linears(problem, arguments);

  problem.x_unsupported_reason = why_x_unsupported(arguments);
  if (arguments.skips_norm) {  // Without a norm, the GEMM reads x itself.
    problem.unsupported_reason = problem.unsupported_reason != nullptr
                                     ? problem.unsupported_reason
                                     : problem.x_unsupported_reason;
    problem.suits_cublas &= suits_cublas(arguments.x);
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
