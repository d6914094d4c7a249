// The backward pass of an activation or a gate, outside a GEMM. Ampere and later.
#pragma once

#include <cuda_runtime_api.h>

#include "freenorm/backward.h"

namespace freenorm::detail {

// input.grad = product * factor * slope(input);  factor.grad = product * activation(input)
//
// An absent operand has null data, and stands for a product of zeros or a factor of ones. A
// gradient may overwrite the product. All matrices but the parts share a dtype, bf16 or fp16.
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
  Mask is_cut = {};  // If present, the input is 0 where this is true, and 1 elsewhere.
};

cudaError_t launch_unfused_activation_backward(const UnfusedActivationBackwardParams& params,
                                               cudaStream_t stream);

}  // namespace freenorm::detail
