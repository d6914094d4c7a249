// linear_activation_backward: validate, plan, launch.
#include "freenorm/backward.h"

#include <array>

#include "device/layout.h"
#include "gemm/epilogues/activation_backward_params.h"
#include "host/activation_backward/operation.h"
#include "host/gemm/launch.h"
#include "host/runtime/column_parts.h"
#include "host/runtime/cublaslt.h"
#include "host/runtime/cuda_check.h"
#include "streaming/unfused_activation_backward.h"

namespace freenorm {
namespace detail {
namespace {

// One valid call that has columns. The kernels see the activation's input, and with a gate the
// factor that multiplies its result.
class ActivationBackwardCall {
 public:
  ActivationBackwardCall(const LinearActivationBackwardArguments& arguments,
                         const PreparedActivationBackward& prepared, Workspace workspace,
                         const Site& site)
      : down_(arguments.down),
        activation_(arguments.activation),
        input_(arguments.gate.value_or(arguments.up)),
        factor_(arguments.gate ? arguments.up : Projection{}),
        is_gated_(arguments.gate.has_value()),
        choice_(prepared),
        parts_(lay_out(prepared.problem, prepared, workspace.data)),
        sums_{column_sums(input_.grad_bias, parts_.bias_parts[0]),
              column_sums(factor_.grad_bias, parts_.bias_parts[input_.grad_bias ? 1 : 0])},
        site_(site) {}

  void run() const {
    if (choice_.fused) {
      run_fused(*choice_.fused);
    } else if (down_.grad_output.rows > 0) {
      run_unfused();
    }
    check(launch_add_parts(sums_, choice_.parts, choice_.part_columns, site_.stream),
          "launching the sums for the biases");
  }

 private:
  void run_fused(const GemmConfig& config) const {
    const ConstMatrix weight = down_.weight.transposed();
    const GemmLauncher launcher(find_kernel<ActivationBackward>({weight.dtype, config.tile}));
    const auto lower = [](const Projection& projection, const ColumnSums& sums) {
      return ActivationOperand{tensor_map(projection.preactivation, kWarpRows),
                               tensor_map(projection.grad, kWarpRows), sums.parts};
    };
    ActivationBackwardParams epilogue{
        .input = lower(input_, sums_[0]),
        .factor = is_gated_ ? lower(factor_, sums_[1]) : ActivationOperand{},
        .parts = static_cast<unsigned>(choice_.parts),
        .part_columns = choice_.part_columns,
        .activation = activation_,
        .is_gated = is_gated_};
    launcher.launch_gemm({.x = {&down_.grad_output, 1},
                          .weights = {&weight, 1},
                          .schedule = config.schedule,
                          .queues = parts_.queues,
                          .epilogue_params = &epilogue,
                          .epilogue_steps = epilogue.epilogue_steps(config.tile),
                          .extra = Extra::kActivating},
                         site_.stream);
  }

  void run_unfused() const {
    ConstMatrix product;
    if (down_.weight.rows > 0) {
      const Matrix& grad = is_gated_ ? factor_.grad : input_.grad;
      require_suits_cublas("down.grad_output", down_.grad_output);
      require_suits_cublas("up.grad", grad);
      multiply(down_.grad_output, down_.weight.transposed(), {}, grad, parts_.scratch, site_);
      product = grad;
    }
    const auto lower = [&](const Projection& projection, const ColumnSums& sums) {
      return UnfusedActivationBackwardParams::Operand{
          projection.preactivation,
          projection.grad,
          {sums.parts, DType::kFloat32, choice_.parts, choice_.part_columns}};
    };
    check(launch_unfused_activation_backward({product, activation_, lower(input_, sums_[0]),
                                              lower(factor_, sums_[1]), choice_.parts},
                                             site_.stream),
          "launching the activation's backward pass");
  }

  LinearGradient down_;
  Activation activation_;
  Projection input_;
  Projection factor_;
  bool is_gated_;
  const ActivationBackwardChoice& choice_;
  ActivationBackwardWorkspace parts_;
  std::array<ColumnSums, 2> sums_;  // The input's sums, and then the factor's.
  Site site_;
};

}  // namespace

PreparedActivationBackward prepare(const LinearActivationBackwardArguments& arguments,
                                   Purpose purpose, const Site& site) {
  validate(arguments, purpose);
  return PreparedActivationBackward::of(problem_of(arguments), arguments.request, purpose, site);
}

void launch(const LinearActivationBackwardArguments& arguments,
            const PreparedActivationBackward& prepared, Workspace workspace, const Site& site) {
  if (!prepared.problem.empty()) {
    ActivationBackwardCall(arguments, prepared, workspace, site).run();
  }
}

}  // namespace detail

Status plan_linear_activation_backward(const LinearActivationBackwardArguments& arguments,
                                       Plan& plan, Stream stream) {
  return detail::plan_operation(arguments, plan, stream);
}

Status linear_activation_backward(const LinearActivationBackwardArguments& arguments,
                                  Workspace workspace, Stream stream) {
  return detail::run_operation(arguments, workspace, stream);
}

}  // namespace freenorm
