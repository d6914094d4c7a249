// The backward passes of a norm, alone or fused into the GEMM beside it, and of an activation.
//
// `normalized` is a norm's output before its gain and its bias, and `rstd` the factor that each row
// was scaled by. The forward calls can write both. Pass the `norm` that the forward call had. Every
// sum is taken in fp32 and in a fixed order.
//
// Each operation has a function that finds its plan and its workspace for the stream's SMs.
// Planning reads no tensor: of each pointer, only the alignment counts, and null passes as aligned.
// The operation itself is enqueued on `stream`. It neither allocates device memory nor waits, and
// can be captured in a graph. Outputs overlap nothing.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "freenorm/activation.h"
#include "freenorm/norm.h"
#include "freenorm/plan.h"
#include "freenorm/status.h"
#include "freenorm/views.h"

namespace freenorm {

// A linear layer after the norm or the activation. The weight has a stride of 1 in either
// dimension.
struct LinearGradient {
  ConstMatrix grad_output = {};  // [M, K], where each linear has its own K.
  ConstMatrix weight = {};       // [K, N]
};

// grad_input = norm_backward(sum of grad_output @ weight) + grad_sum
//
// The linears share a dtype, bf16 or fp16. The other matrices may have any dtype.
struct LinearNormBackwardArguments {
  std::span<const LinearGradient> linears = {};  // At least one.
  ConstMatrix normalized = {};                   // [M, N]
  ConstVector rstd = {};                         // [M], in fp32.
  Norm norm = {};
  std::optional<ConstMatrix> grad_sum = {};  // [M, N]
  Matrix grad_input = {};                    // [M, N]
  PlanRequest request = {};
  // Measures the normalized rows again, to make up for their rounding. That matters where one value
  // dominates a row. `normalized` and `rstd` must then come from a norm with `norm.eps`.
  bool corrects_rounding = false;
};

Status plan_linear_norm_backward(const LinearNormBackwardArguments& arguments, Plan& plan,
                                 Stream stream = nullptr);
Status linear_norm_backward(const LinearNormBackwardArguments& arguments, Workspace workspace,
                            Stream stream);

// Takes the gradient of a sum back through its branch. The matrices and the vectors may have any
// dtype, but for `rstd`.
struct BranchBackward {
  Branch branch = {};  // As it was in the forward call, with the same seed.
  // These two are the forward call's BranchSaves. `rows` is needed with a norm or `grad_scale`, and
  // `rstd` is present exactly when there is a norm.
  std::optional<ConstMatrix> rows = {};
  std::optional<ConstVector> rstd = {};
  std::optional<Matrix> grad_term = {};   // [M, N]: the gradient of the branch's input.
  std::optional<Matrix> grad_scale = {};  // Has the shape of the scale.
  std::optional<Vector> grad_norm_weight = {};
  std::optional<Vector> grad_norm_bias = {};
};

// grad_input = norm_backward(grad_output + grad_output_copy) + grad_sum
//
// That is the gradient of the norm's input, and so of a residual. The call also finds those of the
// parameters, and of any branch. The matrices are [M, N] unless they belong to samples. They and
// the vectors of size N may have any dtype. Only the outputs that are present are computed.
// Normalized rows are measured again, to make up for their rounding.
struct NormalizeBackwardArguments {
  ConstMatrix grad_output = {};
  ConstMatrix x = {};  // The norm's input or, if `is_normalized`, the normalized rows.
  bool is_normalized = false;
  // [M], in fp32. `mean` is present exactly when x is the input of a LayerNorm.
  std::optional<ConstVector> mean = {};
  ConstVector rstd = {};  // [M], in fp32.
  Norm norm = {};
  std::optional<ConstMatrix> grad_sum = {};
  std::optional<Matrix> grad_input = {};
  std::optional<Matrix> grad_input_copy = {};  // grad_input again, in another dtype.
  std::optional<Vector> grad_norm_weight = {};
  std::optional<Vector> grad_norm_bias = {};
  // The gradient of a bias before the branch: the column sums of `branch.grad_term`, which without
  // a branch are those of grad_input.
  std::optional<Vector> grad_bias = {};
  std::optional<ConstMatrix> grad_output_copy = {};  // That of the forward call's `output_copy`.
  SampleAffine sample_affine = {};                   // Only its weight is read.
  // [S, N], like any member of `sample_affine` that they belong to. Each takes the place of the
  // gradient of the norm's own vector.
  std::optional<Matrix> grad_sample_weight = {};
  std::optional<Matrix> grad_sample_bias = {};
  BranchBackward branch = {};
  // The forward call had no norm after the sum, so grad_output is the sum's gradient. `x` and
  // `rstd` then stay empty, and only `grad_input`, `grad_input_copy`, `grad_bias` and `branch`
  // apply.
  bool skips_norm = false;
};

Status plan_normalize_backward(const NormalizeBackwardArguments& arguments, Plan& plan,
                               Stream stream = nullptr);
Status normalize_backward(const NormalizeBackwardArguments& arguments, Workspace workspace,
                          Stream stream);

// Finds the gradients of a linear's weight and of the affine of the norm before it. It starts from
// the gradients that the linear would have with that affine folded in:
//
//   grad_weight      = grad_folded * gain + outer(grad_bias, norm.bias)
//   grad_norm_weight = column sums of weight * grad_folded
//   grad_norm_bias   = grad_bias @ weight
//
// linear_norm_backward therefore need not find the affine's gradients. The matrices have contiguous
// rows and any dtype.
struct FoldBackwardArguments {
  Norm norm = {};
  ConstMatrix weight = {};                      // [K, N]
  std::optional<ConstMatrix> grad_folded = {};  // [K, N]: grad_output.T @ normalized, best in fp32.
  std::optional<ConstVector> grad_bias = {};    // [K], in fp32: grad_output's column sums.
  std::optional<Matrix> grad_weight = {};       // [K, N]
  std::optional<Vector> grad_norm_weight = {};  // [N]
  std::optional<Vector> grad_norm_bias = {};    // [N]
};

Status plan_fold_backward(const FoldBackwardArguments& arguments, Plan& plan,
                          Stream stream = nullptr);
Status fold_backward(const FoldBackwardArguments& arguments, Workspace workspace, Stream stream);

// The output of a linear layer before an activation or a gate, and its gradients.
struct Projection {
  ConstMatrix preactivation = {};  // [M, N]
  Matrix grad = {};                // [M, N]
  std::optional<Vector> grad_bias =
      {};  // [N], in any dtype: the column sums of `grad`, or of its unrounded values.
};

// Finds the gradients of `up` and `gate` in `down(activation(up))` or
// `down(activation(gate) * up)`.
//
// All matrices share a dtype, bf16 or fp16. With no gate, the output of kRelu or kLeakyRelu can
// stand for its preactivation.
struct LinearActivationBackwardArguments {
  LinearGradient down = {};
  Activation activation = Activation::kNone;
  Projection up = {};
  std::optional<Projection> gate = {};
  PlanRequest request = {};
};

Status plan_linear_activation_backward(const LinearActivationBackwardArguments& arguments,
                                       Plan& plan, Stream stream = nullptr);
Status linear_activation_backward(const LinearActivationBackwardArguments& arguments,
                                  Workspace workspace, Stream stream);

// A matrix with a byte for each element. Element (i, j) is `data[i * row_stride + j]`.
struct Mask {
  const bool* data = nullptr;
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  std::int64_t row_stride = columns;
};

// Finds the gradients of `up` and `gate` in `activation(up)` or `activation(gate) * up`, with no
// GEMM.
//
// All matrices are [M, N] and share a dtype, bf16 or fp16. With no gate, kRelu and kLeakyRelu need
// only a sign. Their output can then stand for the preactivation, and so can `is_cut`.
struct ActivationBackwardArguments {
  ConstMatrix grad_output = {};
  Activation activation = Activation::kNone;
  Projection up = {};
  std::optional<Projection> gate = {};
  // True where the preactivation is at most zero. If it is present, `up.preactivation` is left out.
  std::optional<Mask> is_cut = {};
};

Status plan_activation_backward(const ActivationBackwardArguments& arguments, Plan& plan,
                                Stream stream = nullptr);
Status activation_backward(const ActivationBackwardArguments& arguments, Workspace workspace,
                           Stream stream);

}  // namespace freenorm
