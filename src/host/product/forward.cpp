// product: validate, plan, launch.
#include "device/layout.h"
#include "host/planner/planning.h"
#include "host/product/operation.h"
#include "host/runtime/cublaslt.h"
#include "host/runtime/split_k.h"

namespace freenorm {
namespace detail {
namespace {

// A weight's gradient may be small with a very large K, and is then worth splitting among all the
// SMs. With less than the most scratch, cuBLASLt splits no product whose rows are misaligned.
std::size_t scratch_bytes(const ProductArguments& arguments) {
  const auto& [left, right, output] = arguments;
  const std::int64_t outputs = output.rows * output.columns;
  if (outputs == 0 || left.columns == 0) {
    return 0;
  }
  const bool is_aligned = has_aligned_rows(as_stored(left)) && has_aligned_rows(as_stored(right)) &&
                          has_aligned_rows(output);
  return is_aligned ? cublas_scratch_bytes(outputs, left.columns / (2 * kCublasBlockK))
                    : kMostCublasScratchBytes;
}

}  // namespace

PreparedProduct prepare(const ProductArguments& arguments, Purpose purpose, const Site& /*site*/) {
  validate(arguments, purpose);
  return {{.workspace_bytes = scratch_bytes(arguments),
           .reason = "there is no norm",
           .operation = Operation::kLinear}};
}

void launch(const ProductArguments& arguments, const PreparedProduct& prepared, Workspace workspace,
            const Site& site) {
  const auto& [left, right, output] = arguments;
  if (output.rows == 0 || output.columns == 0) {
    return;
  }
  require_suits_cublas("left", as_stored(left));
  require_suits_cublas("right", as_stored(right));
  require_suits_cublas("output", output);
  multiply(left, right.transposed(), {}, output, {workspace.data, prepared.plan.workspace_bytes},
           site);
}

}  // namespace detail

Status plan_product(const ProductArguments& arguments, Plan& plan, Stream stream) {
  return detail::plan_operation(arguments, plan, stream);
}

Status product(const ProductArguments& arguments, Workspace workspace, Stream stream) {
  return detail::run_operation(arguments, workspace, stream);
}

}  // namespace freenorm
