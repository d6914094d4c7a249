// norm_linear and fold: validate, plan, launch.
#include <array>

#include "host/norm_linear/operation.h"
#include "host/runtime/cuda_check.h"
#include "streaming/fold/fold.h"

namespace freenorm {
namespace detail {

PreparedNormLinear prepare(const NormLinearArguments& arguments, Purpose purpose,
                           const Site& site) {
  validate(arguments, purpose);
  return PreparedNormLinear::of(problem_of(arguments), arguments.request, purpose, site);
}

}  // namespace detail

Status plan_norm_linear(const NormLinearArguments& arguments, Plan& plan, Stream stream) {
  return detail::plan_operation(arguments, plan, stream);
}

Status norm_linear(const NormLinearArguments& arguments, Workspace workspace, Stream stream) {
  return detail::run_operation(arguments, workspace, stream);
}

Status fold(const FoldArguments& arguments, Stream stream) {
  using namespace detail;
  return status_of([&] {
    validate(arguments);
    if (arguments.weight.rows == 0) {
      return;
    }
    const char* no_kernels = Site{stream}.device().why_no_kernels(arguments.weight.dtype);
    if (const char* unsupported_reason =
            no_kernels != nullptr ? no_kernels : why_fold_unsupported(arguments)) {
      fail(StatusCode::kUnsupported, "there is no use in folding, as ", unsupported_reason);
    }
    const std::array tasks{FoldTask{arguments.weight, arguments.bias.value_or(ConstVector{}),
                                    arguments.folded_weight, arguments.terms}};
    check(launch_fold(tasks, lower(arguments.norm), stream), "launching the fold");
  });
}

}  // namespace freenorm
