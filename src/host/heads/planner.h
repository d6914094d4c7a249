// What planning needs to know of a HeadTransform, and the workspace of its backward pass.
#pragma once

#include <algorithm>

#include "freenorm/norm_linear.h"
#include "heads/slice_layout.h"
#include "heads/tile_order.h"

namespace freenorm::detail {

// The heads of a call of norm_linear.
struct HeadsProblem {
  HeadLayout layout = {};
  std::int64_t query_columns = 0;
  std::int64_t columns = 0;  // Those of the queries and the keys.
  std::int64_t period = 0;   // See RopeTables.
  bool has_norm = false;
  bool subtracts_mean = false;
  bool saves = false;
  bool suits_gemm = false;  // Our GEMM's epilogue can take them.

  // The heads of the linear that has `width` columns from `first_column` on.
  [[nodiscard]] LinearHeads in_linear(std::int64_t first_column, std::int64_t width) const {
    const auto within = [&](std::int64_t end) {
      return static_cast<int>(std::clamp<std::int64_t>(end - first_column, 0, width));
    };
    return {within(query_columns), within(columns),
            static_cast<int>(std::min(first_column, columns) / layout.size)};
  }

  bool operator==(const HeadsProblem&) const = default;
};

std::optional<HeadsProblem> heads_problem_of(const NormLinearArguments& arguments);

// The gradient whose rows and dtype the others must have.
inline const Matrix& first_product(const HeadsBackwardArguments& arguments) {
  return (arguments.heads.query_heads > 0 ? arguments.query : arguments.key).grad_product;
}

inline std::int64_t all_heads(const HeadsBackwardArguments& arguments) {
  return arguments.heads.query_heads + arguments.heads.key_heads +
         arguments.value.grad_output.heads;
}

struct HeadsBackwardWorkspace {
  HeadGrid grid;
  HeadParts sums;
  std::size_t bytes;
};

HeadsBackwardWorkspace lay_out(const HeadsBackwardArguments& arguments, void* workspace);

}  // namespace freenorm::detail
