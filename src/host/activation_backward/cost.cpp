// The kernels of each path of linear_activation_backward, and the work that they do.
#include "host/activation_backward/cost.h"

#include <limits>

#include "host/cost/cublas.h"
#include "host/cost/gemm.h"

namespace freenorm::detail {

double time_of(const ActivationBackwardProblem& problem, const ActivationBackwardChoice& choice,
               const CostModel& model) {
  const NormLinearProblem& gemm = problem.gemm;
  if (!choice.fused && !gemm.suits_cublas) {
    return std::numeric_limits<double>::infinity();
  }
  const CostParameters& fitted = model.parameters;
  const ProductShape shape{gemm.m, gemm.k, gemm.n(), gemm.weights_transposed};
  // Each projection has a preactivation to read and a gradient to write.
  const double element_bytes = (problem.is_gated ? 2 : 1) * 2 * kOperandBytes;
  const double sums = problem.bias_gradients > 0
                          ? model.pass_time(problem.bias_gradients * real(choice.parts) *
                                            choice.part_columns * sizeof(float))
                          : 0;
  if (choice.fused) {
    const EpilogueWork epilogue{
        .step_bytes = element_bytes,
        .steps = fitted.derivative * activation_time(gemm.activation, fitted) +
                 fitted.column_terms * problem.bias_gradients};
    return gemm_time(shape, epilogue, *choice.fused, model) + sums;
  }
  const double pass_bytes = shape.elements() * (kOperandBytes + element_bytes);
  return cublas_time(shape, {}, model) + model.pass_time(pass_bytes) + sums;
}

}  // namespace freenorm::detail
