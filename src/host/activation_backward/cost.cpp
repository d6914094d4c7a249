// The kernels of each path of linear_activation_backward, and the work that they do.
#include "host/activation_backward/cost.h"

#include <limits>

#include "host/cost/cublas.h"
#include "host/cost/gemm.h"

namespace freenorm::detail {
namespace {

// The time of the kernel that adds up the parts of the biases' gradients, if any are wanted.
double add_parts_time(const ActivationBackwardProblem& problem,
                      const ActivationBackwardChoice& choice, const CostModel& model) {
  if (problem.bias_gradients == 0) {
    return 0;
  }
  const double bytes = problem.bias_gradients * static_cast<double>(choice.parts_bytes());
  return overlapped(model.pass_time(bytes),
                    model.parameters.launch + model.parameters.part_latency * choice.parts);
}

}  // namespace

double time_of(const ActivationBackwardProblem& problem, const ActivationBackwardChoice& choice,
               const CostModel& model) {
  const NormLinearProblem& gemm = problem.gemm;
  if (!choice.fused && !gemm.suits_cublas) {
    return std::numeric_limits<double>::infinity();
  }
  const CostParameters& fitted = model.parameters;
  const ProductShape shape{gemm.m, gemm.k, gemm.n(), gemm.weights_transposed};
  // Each projection has a preactivation to read, and a gradient to write.
  const double bytes_each_way = (problem.is_gated ? 2 : 1) * kOperandBytes;
  const double add_parts = add_parts_time(problem, choice, model);
  if (choice.fused) {
    const EpilogueWork epilogue{
        .stored_bytes = bytes_each_way,
        .loaded_bytes = bytes_each_way,
        .steps = fitted.derivative * activation_time(gemm.activation, fitted) +
                 fitted.column_terms * problem.bias_gradients +
                 (problem.is_gated ? fitted.gated_load : 0)};
    return gemm_time(shape, epilogue, *choice.fused, model) + add_parts;
  }
  const double pass_bytes = shape.elements() * (kOperandBytes + 2 * bytes_each_way);
  return cublas_time(shape, {}, model) + model.pass_time(pass_bytes) + add_parts;
}

}  // namespace freenorm::detail
