// heads_backward: validate, plan, launch.
#include <array>

#include "heads/streaming_heads.h"
#include "host/heads/operation.h"
#include "host/runtime/column_parts.h"
#include "host/runtime/cuda_check.h"

namespace freenorm {
namespace detail {

PreparedHeadsBackward prepare(const HeadsBackwardArguments& arguments, Purpose purpose,
                              const Site& /*site*/) {
  validate(arguments, purpose);
  return {{.workspace_bytes = lay_out(arguments, nullptr).bytes,
           .reason = "there is no GEMM",
           .operation = Operation::kNormalizeBackward}};
}

void launch(const HeadsBackwardArguments& arguments, const PreparedHeadsBackward& /*prepared*/,
            Workspace workspace, const Site& site) {
  const HeadsBackwardWorkspace parts = lay_out(arguments, workspace.data);
  const auto if_present = [](const HeadGradient& gradient) {
    return gradient.grad_output.heads > 0 ? gradient : HeadGradient{};
  };
  if (const auto rows = static_cast<int>(first_product(arguments).rows); rows > 0) {
    const HeadsBackwardParams params{
        .transform = lower(arguments.heads),
        .grid = parts.grid,
        .rows = rows,
        .gradients = {if_present(arguments.query), if_present(arguments.key),
                      if_present(arguments.value)},
        .saves = arguments.saves.value_or(ConstHeadSaves{}),
        .parts = parts.sums};
    check(launch_heads_backward(params, site.stream), "launching the heads' backward pass");
  }
  const auto head_size = static_cast<int>(arguments.heads.head_size);
  const HeadAffineGradients& query = arguments.grad_query_affine;
  const HeadAffineGradients& key = arguments.grad_key_affine;
  const std::array affines{column_sums(query.weight, parts.sums.weights[kQuery]),
                           column_sums(key.weight, parts.sums.weights[kKey]),
                           column_sums(query.bias, parts.sums.norm_biases[kQuery]),
                           column_sums(key.bias, parts.sums.norm_biases[kKey])};
  check(launch_add_parts(affines, parts.grid.ctas(), head_size, site.stream),
        "launching the sums for the heads' affines");
  const std::array bias{column_sums(arguments.grad_bias, parts.sums.bias)};
  check(launch_add_parts(bias, parts.grid.stripes, parts.grid.heads * head_size, site.stream),
        "launching the sums for the bias");
}

}  // namespace detail

Status plan_heads_backward(const HeadsBackwardArguments& arguments, Plan& plan, Stream stream) {
  return detail::plan_operation(arguments, plan, stream);
}

Status heads_backward(const HeadsBackwardArguments& arguments, Workspace workspace, Stream stream) {
  return detail::run_operation(arguments, workspace, stream);
}

}  // namespace freenorm
