// Checks the arguments of linear_activation_backward and activation_backward.
#include "host/activation_backward/operation.h"

namespace freenorm::detail {
namespace {

// Checks the projections of a call against `model`, which has their shape and their dtype.
struct ProjectionChecker {
  Checker check;
  ConstMatrix model;
  const char* model_name;

  void matrix(const char* name, const ConstMatrix& view) const {
    check.matrix(name, view, model.rows, model.columns);
    require_dtype(name, view.dtype, model_name, model.dtype);
  }

  void gradients(const Projection& projection) const {
    matrix("grad", projection.grad);
    check.vector("grad_bias", projection.grad_bias, model.columns);
  }

  void projections(const Projection& up, const std::optional<Projection>& gate) const {
    const auto whole = [&](const Projection& projection) {
      matrix("preactivation", projection.preactivation);
      gradients(projection);
    };
    with_prefix([&] { whole(up); }, "up.");
    if (gate) {
      with_prefix([&] { whole(*gate); }, "gate.");
    }
  }
};

void validate_mask(const Checker& check, const Mask& mask,
                   const ActivationBackwardArguments& arguments) {
  const Activation activation = arguments.activation;
  require(
      !arguments.gate && (activation == Activation::kRelu || activation == Activation::kLeakyRelu),
      "is_cut is present; expected it only with kRelu or kLeakyRelu, and no gate");
  require(arguments.up.preactivation.data == nullptr,
          "up.preactivation is present; expected null data, as is_cut is present");
  const std::int64_t m = arguments.grad_output.rows;
  const std::int64_t n = arguments.grad_output.columns;
  require(mask.rows == m && mask.columns == n, "is_cut has shape [", mask.rows, ", ", mask.columns,
          "]; expected [", m, ", ", n, "]");
  require(m <= 1 || n == 0 || mask.row_stride >= n, "is_cut has a row stride of ", mask.row_stride,
          "; expected rows that do not overlap");
  check.memory("is_cut", mask.data, sizeof(bool), m * n);
}

}  // namespace

void validate(const LinearActivationBackwardArguments& arguments, Purpose purpose) {
  const Checker check(purpose);
  const ConstMatrix& grad_output = arguments.down.grad_output;
  const ConstMatrix& weight = arguments.down.weight;
  const std::int64_t m = grad_output.rows;
  const std::int64_t n = weight.columns;
  check.weight("down.weight", weight, n);
  require_half("down.weight", weight.dtype);
  check.matrix("down.grad_output", grad_output, m, weight.rows);
  require_dtype("down.grad_output", grad_output.dtype, "the weight", weight.dtype);
  require_known(arguments.activation);
  const ProjectionChecker checker{check, {nullptr, weight.dtype, m, n}, "the weight"};
  checker.projections(arguments.up, arguments.gate);
}

void validate(const ActivationBackwardArguments& arguments, Purpose purpose) {
  const Checker check(purpose);
  const ConstMatrix& grad_output = arguments.grad_output;
  check.matrix("grad_output", grad_output, grad_output.rows, grad_output.columns);
  require_half("grad_output", grad_output.dtype);
  require_known(arguments.activation);
  const ProjectionChecker checker{check, grad_output, "grad_output"};
  if (arguments.is_cut) {
    validate_mask(check, *arguments.is_cut, arguments);
    with_prefix([&] { checker.gradients(arguments.up); }, "up.");
  } else {
    checker.projections(arguments.up, arguments.gate);
  }
}

}  // namespace freenorm::detail
