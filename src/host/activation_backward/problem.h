// A call of linear_activation_backward or activation_backward, reduced to what decides its plan.
#pragma once

#include "freenorm/backward.h"
#include "host/norm_linear/problem.h"

namespace freenorm::detail {

struct ActivationBackwardProblem {
  NormLinearProblem gemm;  // The GEMM, as a norm_linear that skips the norm.
  int bias_gradients = 0;
  bool is_gated = false;  // The product gives the gradients of two projections.

  // With no rows, there are still the biases' gradients to clear.
  [[nodiscard]] bool empty() const { return gemm.widths.empty(); }

  bool operator==(const ActivationBackwardProblem&) const = default;
};

ActivationBackwardProblem problem_of(const LinearActivationBackwardArguments& arguments);
ActivationBackwardProblem problem_of(const ActivationBackwardArguments& arguments);  // Its K is 0.

}  // namespace freenorm::detail
