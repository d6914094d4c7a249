// The backward pass of an activation or a gate, after a cuBLASLt product. Ampere and later.
#pragma once

#include <cuda_runtime_api.h>

#include "freenorm/activation.h"
#include "freenorm/views.h"

namespace freenorm::detail {

// input.grad = product * factor * slope(input);  factor.grad = product * activation(input)
//
// An absent operand has null data, and stands for a product of zeros or a factor of ones. A
// gradient may overwrite the product.
struct UnfusedActivationBackwardParams {
  struct Operand {
    ConstMatrix values = {};
    Matrix grad = {};
    Matrix parts = {};  // Row i has the column sums of the rows i, i + stripes, ... of `grad`.
  };

  ConstMatrix product;
  Activation activation;
  Operand input;
  Operand factor;
  int stripes;
};

cudaError_t launch_unfused_activation_backward(const UnfusedActivationBackwardParams& params,
                                               cudaStream_t stream);

}  // namespace freenorm::detail
