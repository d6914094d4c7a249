// Reduces a call's heads to a problem, and lays out the workspace of their backward pass.
#include "host/heads/planner.h"

#include "device/layout.h"
#include "host/runtime/workspace.h"

namespace freenorm::detail {

std::optional<HeadsProblem> heads_problem_of(const NormLinearArguments& arguments) {
  if (!arguments.heads) {
    return std::nullopt;
  }
  const HeadTransform& heads = *arguments.heads;
  const auto& saves = arguments.head_saves;
  return HeadsProblem{.layout = layout_of(heads),
                      .query_columns = heads.query_heads * heads.head_size,
                      .columns = (heads.query_heads + heads.key_heads) * heads.head_size,
                      .period = heads.rope ? period_of(*heads.rope) : 0,
                      .has_norm = heads.norm.has_value(),
                      .subtracts_mean = heads.norm && heads.norm->kind == NormKind::kLayer,
                      .saves = saves.has_value(),
                      .suits_gemm = suits_tiles(layout_of(heads)) &&
                                    (!saves || suits_tensor_map(saves->normalized))};
}

HeadsBackwardWorkspace lay_out(const HeadsBackwardArguments& arguments, void* workspace) {
  const std::int64_t head_size = arguments.heads.head_size;
  const HeadGrid grid =
      HeadGrid::for_sums(static_cast<int>(head_size), static_cast<int>(all_heads(arguments)),
                         first_product(arguments).rows);
  const std::int64_t head_bytes = head_size * std::int64_t{sizeof(float)};
  WorkspaceAllocator parts(workspace);
  const auto for_affine = [&](const std::optional<Vector>& gradient) {
    return parts.allocate_for(gradient, padded(grid.ctas() * head_bytes));
  };
  const HeadAffineGradients& query = arguments.grad_query_affine;
  const HeadAffineGradients& key = arguments.grad_key_affine;
  return {.grid = grid,
          .sums = {.weights = {for_affine(query.weight), for_affine(key.weight)},
                   .norm_biases = {for_affine(query.bias), for_affine(key.bias)},
                   .bias = parts.allocate_for(arguments.grad_bias,
                                              padded(head_bytes * grid.heads * grid.stripes))},
          .bytes = parts.used()};
}

}  // namespace freenorm::detail
