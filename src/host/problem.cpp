// What the fused kernels require of a call.
#include "host/problem.h"

#include "device/layout.h"

namespace freenorm::detail {
namespace {

template <class View>
int element_bytes(const std::optional<View>& view) {
  return view ? size_of(view->dtype) : 0;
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

  if (x.columns == 0) {
    return "there is nothing to multiply";
  }
  if (x.columns % 8 != 0 || weight.rows % 8 != 0) {
    return "the fused kernels need K and N to be multiples of 8";
  }
  if (!suits_tensor_map(x) || !suits_tensor_map(as_stored(weight)) || !suits_tensor_map(output) ||
      !mappable(residual) || !mappable(post_residual) || !mappable(sum)) {
    return "the fused kernels need every row to start at a multiple of 16 bytes";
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

}  // namespace freenorm::detail
