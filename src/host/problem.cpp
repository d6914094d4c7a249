// What the fused kernels require of a call.
#include "host/problem.h"

#include "device/layout.h"
#include "device/linear_table.h"

namespace freenorm::detail {
namespace {

template <class View>
int element_bytes(const std::optional<View>& view) {
  return view ? size_of(view->dtype) : 0;
}

constexpr const char* kMisaligned =
    "the fused kernels need every row to start at a multiple of 16 bytes";

bool is_absent_or_aligned(const std::optional<ConstVector>& vector) {
  return !vector || is_aligned(*vector);
}

bool has_aligned_vectors(const Norm& norm) {
  return is_absent_or_aligned(norm.weight) && is_absent_or_aligned(norm.bias);
}

const char* obstacle_in_weight(const ConstMatrix& weight) {
  if (weight.columns == 0) {
    return "there is nothing to multiply";
  }
  if (weight.columns % 8 != 0 || weight.rows % 8 != 0) {
    return "the fused kernels need K and N to be multiples of 8";
  }
  return suits_tensor_map(as_stored(weight)) ? nullptr : kMisaligned;
}

const char* obstacle_in(const Linear& linear, const Linear& first) {
  if (const char* obstacle = obstacle_in_weight(linear.weight)) {
    return obstacle;
  }
  if (is_row_major(linear.weight) != is_row_major(first.weight)) {
    return "the fused kernels need all the weights in one layout";
  }
  const bool is_mappable = suits_tensor_map(linear.output) && is_absent_or_aligned(linear.bias) &&
                           (!linear.terms || has_aligned_rows(*linear.terms));
  return is_mappable ? nullptr : kMisaligned;
}

bool cublas_can_write(const Linear& linear) {
  const bool can_add_bias =
      !linear.bias || (linear.bias->dtype == linear.output.dtype && is_aligned(*linear.bias) &&
                       has_aligned_rows(linear.output));
  return can_add_bias && !linear.terms && linear.weight.columns > 0 && suits_cublas(linear.output);
}

const char* obstacle_to_fusion(const LinearNormArguments& arguments) {
  const auto& [x, weight, bias, norm, residual, post_residual, output, sum, request] = arguments;
  const auto mappable = [](const auto& view) { return !view || suits_tensor_map(*view); };
  const auto has_dtype = [](const auto& view, DType dtype) {
    return !view || view->dtype == dtype;
  };
  const auto stream_is = [&, &residual = residual, &sum = sum](DType dtype) {
    return has_dtype(residual, dtype) && has_dtype(sum, dtype);
  };

  if (const char* obstacle = obstacle_in_weight(weight)) {
    return obstacle;
  }
  if (!suits_tensor_map(x) || !suits_tensor_map(output) || !mappable(residual) ||
      !mappable(post_residual) || !mappable(sum)) {
    return kMisaligned;
  }
  if (!stream_is(x.dtype) && !stream_is(DType::kFloat32)) {
    return "the fused kernels need the residual and the sum both in x's dtype or both in fp32";
  }
  if (!has_dtype(post_residual, x.dtype)) {
    return "the fused kernels need post_residual in x's dtype";
  }
  return nullptr;
}

}  // namespace

Problem problem_of(const LinearNormArguments& arguments) {
  return {.m = arguments.x.rows,
          .k = arguments.x.columns,
          .n = arguments.weight.rows,
          .stream_bytes = element_bytes(arguments.residual) + element_bytes(arguments.sum),
          .addend_bytes = element_bytes(arguments.post_residual),
          .obstacle = obstacle_to_fusion(arguments)};
}

NormLinearProblem problem_of(const NormLinearArguments& arguments) {
  const Norm& norm = arguments.norm;
  const bool subtracts_mean = norm.kind == NormKind::kLayer;
  const Linear& first = arguments.linears.front();
  const bool needs_fold = !first.terms && (subtracts_mean || norm.weight || norm.bias);
  NormLinearProblem problem{
      .m = arguments.x.rows,
      .k = arguments.x.columns,
      .x_element_bytes = size_of(arguments.x.dtype),
      .subtracts_mean = subtracts_mean,
      .only_scales = !subtracts_mean && !norm.bias && first.weight.dtype == DType::kBFloat16,
      .needs_fold = needs_fold,
      .has_terms = subtracts_mean || norm.bias || first.terms ||
                   (needs_fold && first.weight.dtype == DType::kFloat16),
      .second_pass =
          arguments.activation == Activation::kNone ? SecondPass::kNone : SecondPass::kInPlace};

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
    if (!cublas_can_write(linear)) {
      problem.second_pass = SecondPass::kFromFp32;
    }
    if (problem.obstacle == nullptr) {
      problem.obstacle = obstacle_in(linear, *leader);
    }
  }
  if (problem.widths.size() > kMaxLinears || problem.n() > kMaxExtent) {
    problem.obstacle =
        "the fused kernels take up to 8 weights, with as many rows in all as one may have";
  }

  if (arguments.x.dtype != first.weight.dtype) {
    problem.x_obstacle = "x must be normalized before it is rounded to the weights' dtype";
  } else if (!suits_tensor_map(arguments.x) || !has_aligned_vectors(norm)) {
    problem.x_obstacle = kMisaligned;
  }
  return problem;
}

const char* obstacle_to_folding(const FoldArguments& arguments) {
  if (const char* obstacle = obstacle_in_weight(arguments.weight)) {
    return obstacle;
  }
  return has_aligned_vectors(arguments.norm) ? obstacle_in_weight(arguments.folded_weight)
                                             : kMisaligned;
}

}  // namespace freenorm::detail
