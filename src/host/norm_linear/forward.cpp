// norm_linear and fold: validate, plan, launch.
#include <array>

#include "freenorm/norm_linear.h"
#include "host/gemm/operation.h"
#include "host/norm_linear/launch.h"
#include "host/runtime/cuda_check.h"
#include "host/validate/validate.h"
#include "streaming/fold.h"

namespace freenorm {

Status plan_norm_linear(const NormLinearArguments& arguments, Plan& plan) {
  return detail::plan_gemm_operation(arguments, plan);
}

Status norm_linear(const NormLinearArguments& arguments, Workspace workspace, Stream stream) {
  return detail::run_gemm_operation(arguments, workspace, stream, detail::launch_norm_linear);
}

Status fold(const FoldArguments& arguments, Stream stream) {
  using namespace detail;
  return status_of([&] {
    validate(arguments);
    if (arguments.weight.rows == 0) {
      return;
    }
    if (const char* unsupported_reason = current_device_facts().is_hopper()
                                             ? why_fold_unsupported(arguments)
                                             : "the fused kernels need a Hopper GPU") {
      fail(StatusCode::kUnsupported, "there is no use in folding, as ", unsupported_reason);
    }
    const std::array tasks{FoldTask{arguments.weight, arguments.bias.value_or(ConstVector{}),
                                    arguments.folded_weight, arguments.terms}};
    check(launch_fold(tasks, lower(arguments.norm), stream), "launching the fold");
  });
}

}  // namespace freenorm
