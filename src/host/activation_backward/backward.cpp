// linear_activation_backward and activation_backward: validate, plan, launch.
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
  template <class Arguments>
  ActivationBackwardCall(const Arguments& arguments, const PreparedActivationBackward& prepared,
                         Workspace workspace, const Site& site)
      : activation_(arguments.activation),
        input_(arguments.gate.value_or(arguments.up)),
        factor_(arguments.gate ? arguments.up : Projection{}),
        is_gated_(arguments.gate.has_value()),
        choice_(prepared),
        parts_(lay_out(prepared.problem, prepared, workspace.data)),
        sums_{column_sums(input_.grad_bias, parts_.bias_parts[0]),
              column_sums(factor_.grad_bias, parts_.bias_parts[input_.grad_bias ? 1 : 0])},
        site_(site) {}

  void run_after(const LinearGradient& down) const {
    if (choice_.fused) {
      run_fused(down, *choice_.fused);
    } else if (down.grad_output.rows > 0) {
      run_streaming(unfused_product(down), {});
    }
    add_parts();
  }

  void run_alone(const ConstMatrix& grad_output, const Mask& is_cut) const {
    if (grad_output.rows > 0) {
      run_streaming(grad_output, is_cut);
    }
    add_parts();
  }

 private:
  void run_fused(const LinearGradient& down, const GemmConfig& config) const {
    const ConstMatrix weight = down.weight.transposed();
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
    launcher.launch_gemm({.x = {&down.grad_output, 1},
                          .weights = {&weight, 1},
                          .schedule = config.schedule,
                          .queues = parts_.queues,
                          .epilogue_params = &epilogue,
                          .epilogue_steps = epilogue.epilogue_steps(config.tile),
                          .extra = Extra::kActivating},
                         site_.stream);
  }

  // The product lies where a gradient will overwrite it. With a K of zero, it is absent.
  [[nodiscard]] ConstMatrix unfused_product(const LinearGradient& down) const {
    if (down.weight.rows == 0) {
      return {};
    }
    const Matrix& grad = is_gated_ ? factor_.grad : input_.grad;
    require_suits_cublas("down.grad_output", down.grad_output);
    require_suits_cublas("up.grad", grad);
    multiply(down.grad_output, down.weight.transposed(), {}, grad, parts_.scratch, site_);
    return grad;
  }

  void run_streaming(const ConstMatrix& product, const Mask& is_cut) const {
    const auto lower = [&](const Projection& projection, const ColumnSums& sums) {
      return UnfusedActivationBackwardParams::Operand{
          projection.preactivation,
          projection.grad,
          {sums.parts, DType::kFloat32, choice_.parts, choice_.part_columns}};
    };
    check(launch_unfused_activation_backward({product, activation_, lower(input_, sums_[0]),
                                              lower(factor_, sums_[1]), choice_.parts, is_cut},
                                             site_.stream),
          "launching the activation's backward pass");
  }

  void add_parts() const {
    check(launch_add_parts(sums_, choice_.parts, choice_.part_columns, site_.stream),
          "launching the sums for the biases");
  }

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
    ActivationBackwardCall(arguments, prepared, workspace, site).run_after(arguments.down);
  }
}

PreparedActivationBackward prepare(const ActivationBackwardArguments& arguments, Purpose purpose,
                                   const Site& /*site*/) {
  validate(arguments, purpose);
  const ActivationBackwardProblem problem = problem_of(arguments);
  return {choose_without_gemm(problem), problem};
}

void launch(const ActivationBackwardArguments& arguments,
            const PreparedActivationBackward& prepared, Workspace workspace, const Site& site) {
  if (!prepared.problem.empty()) {
    ActivationBackwardCall(arguments, prepared, workspace, site)
        .run_alone(arguments.grad_output, arguments.is_cut.value_or(Mask{}));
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

Status plan_activation_backward(const ActivationBackwardArguments& arguments, Plan& plan,
                                Stream stream) {
  return detail::plan_operation(arguments, plan, stream);
}

Status activation_backward(const ActivationBackwardArguments& arguments, Workspace workspace,
                           Stream stream) {
  return detail::run_operation(arguments, workspace, stream);
}

}  // namespace freenorm
