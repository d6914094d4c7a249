// A plain matrix product, such as a weight's gradient.
#pragma once

#include "freenorm/plan.h"
#include "freenorm/status.h"
#include "freenorm/views.h"

namespace freenorm {

// output = left @ right, by cuBLASLt, with every term summed in fp32
//
// Called directly, cuBLASLt 13.0 leaves out the last terms of some long sums. In a weight's
// gradient, those are the last tokens.
//
// The operands share a dtype, bf16 or fp16, and each has a stride of 1 in either dimension. The
// output has that dtype or fp32, a column stride of 1, and overlaps nothing.
struct ProductArguments {
  ConstMatrix left = {};   // [M, K]
  ConstMatrix right = {};  // [K, N]
  Matrix output = {};      // [M, N]
};

// plan_product finds the workspace for the stream's SMs, and reads no tensor. product enqueues
// the operation on `stream`. It neither allocates device memory nor waits, and can be captured in a
// graph.
Status plan_product(const ProductArguments& arguments, Plan& plan, Stream stream = nullptr);
Status product(const ProductArguments& arguments, Workspace workspace, Stream stream);

}  // namespace freenorm
