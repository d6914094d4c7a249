// Gives a timed call the operands that operands.py gave it, as views with no memory.
#include "timed_call.h"

#include <vector>

namespace freenorm::detail {
namespace {

template <class View>
std::optional<View> present_if(bool is_present, const View& view) {
  return is_present ? std::optional(view) : std::nullopt;
}

Matrix matrix(std::int64_t rows, std::int64_t columns) {
  return {.rows = rows, .columns = columns};
}

Matrix rows_of(const TimedCall& call) { return matrix(call.m, call.n); }

Matrix stream_of(const TimedCall& call) {
  return {nullptr, call.residual_bytes == 4 ? DType::kFloat32 : DType::kBFloat16, call.m, call.n};
}

std::optional<Matrix> residual_of(const TimedCall& call) {
  return present_if(call.residual_bytes > 0, stream_of(call));
}

// Its shape is [n, k].
Matrix weight_of(const TimedCall& call) {
  return call.is_transposed ? matrix(call.k, call.n).transposed() : matrix(call.n, call.k);
}

std::optional<Vector> bias_of(const TimedCall& call) {
  return present_if(call.has_bias, Vector{.size = call.n});
}

Norm norm_of(const TimedCall& call, std::int64_t width) {
  const ConstVector vector{.size = width};
  return {.kind = call.norm == TimedCall::Normalization::kLayer ? NormKind::kLayer : NormKind::kRms,
          .weight = present_if(call.has_gain, vector),
          .bias = present_if(call.has_shift, vector)};
}

LinearGradient gradient_of(const TimedCall& call) {
  return {matrix(call.m, call.k), weight_of(call).transposed()};
}

NormLinearProblem norm_linear_problem(const TimedCall& call) {
  const std::vector linears(call.linears,
                            Linear{.weight = weight_of(call),
                                   .bias = bias_of(call),
                                   .output = rows_of(call),
                                   .preactivation = present_if(call.saves, rows_of(call))});
  return problem_of(NormLinearArguments{.x = matrix(call.m, call.k),
                                        .norm = norm_of(call, call.k),
                                        .linears = linears,
                                        .activation = call.activation,
                                        .skips_norm = call.norm == TimedCall::Normalization::kNone,
                                        .is_gated = call.is_gated,
                                        .residual = residual_of(call)});
}

ActivationBackwardProblem activation_backward_problem(const TimedCall& call) {
  const Projection projection{rows_of(call), rows_of(call), bias_of(call)};
  return problem_of(LinearActivationBackwardArguments{
      gradient_of(call), call.activation, projection, present_if(call.is_gated, projection)});
}

LinearNormProblem linear_norm_problem(const TimedCall& call) {
  return problem_of(
      LinearNormArguments{.x = matrix(call.m, call.k),
                          .weight = weight_of(call),
                          .bias = bias_of(call),
                          .norm = norm_of(call, call.n),
                          .residual = residual_of(call),
                          .post_residual = present_if(call.has_post_residual, rows_of(call)),
                          .output = rows_of(call),
                          .sum = present_if(call.returns_sum, stream_of(call)),
                          .normalized = present_if(call.saves, rows_of(call))});
}

LinearNormProblem norm_backward_problem(const TimedCall& call) {
  const std::vector linears(call.linears, gradient_of(call));
  return problem_of(LinearNormBackwardArguments{.linears = linears,
                                                .normalized = rows_of(call),
                                                .norm = norm_of(call, call.n),
                                                .grad_sum = residual_of(call),
                                                .grad_input = stream_of(call),
                                                .corrects_rounding = true});
}

}  // namespace

AnyProblem problem_of(const TimedCall& call) {
  switch (call.operation) {
    case TimedCall::Kind::kNormLinear:
      return norm_linear_problem(call);
    case TimedCall::Kind::kLinearActivationBackward:
      return activation_backward_problem(call);
    case TimedCall::Kind::kLinearNorm:
      return linear_norm_problem(call);
    case TimedCall::Kind::kLinearNormBackward:
      break;
  }
  return norm_backward_problem(call);
}

}  // namespace freenorm::detail
