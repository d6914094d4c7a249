// A norm with the linear layers that follow it.
#pragma once

#include <optional>
#include <span>

#include "freenorm/activation.h"
#include "freenorm/heads.h"
#include "freenorm/norm.h"
#include "freenorm/plan.h"
#include "freenorm/status.h"
#include "freenorm/views.h"

namespace freenorm {

// The number of rows in the fp32 matrix of terms that goes with a folded weight.
inline constexpr int kFoldedTerms = 3;

// One linear layer. The weight has a stride of 1 in either dimension, and the output a column
// stride of 1. Weight and output share a dtype, bf16 or fp16, but with a residual the output may be
// fp32.
struct Linear {
  ConstMatrix weight = {};               // [N, K]
  std::optional<ConstVector> bias = {};  // [N]
  Matrix output = {};                    // [M, N]
  // [kFoldedTerms, N]. Present if the linear is folded: `terms` and `weight` then both come from
  // `fold`.
  std::optional<ConstMatrix> terms = {};
  // [M, N], in the weight's dtype: receives the activation's input. It is present in every linear
  // or in none, and only with an activation or a gate.
  std::optional<Matrix> preactivation = {};
};

// For each linear: output = activation(norm(x) @ weight.T + bias)
//
// The linears share a dtype. x may have another, and is then normalized before it is rounded. If
// one linear is folded, all must be, for a norm of kind `norm.kind`. Then neither the linears nor
// the norm have a bias, and the norm has no weight. Outputs overlap nothing.
struct NormLinearArguments {
  ConstMatrix x = {};  // [M, K]
  Norm norm = {};
  std::span<const Linear> linears = {};  // At least one.
  Activation activation = Activation::kNone;
  PlanRequest request = {};
  // x is the norm's output already, so only the linears remain. x must then have their dtype, the
  // linears are not folded, and the norm has no weight or bias.
  bool skips_norm = false;
  // There are two linears of one shape. The first linear's `output` receives
  // `activation(first) * second`, and the second linear's `output` stays empty.
  bool is_gated = false;
  // [M, N], in any dtype. The residual is added before the output is rounded. It is allowed only
  // with `skips_norm`, one linear and no activation, as in an MLP's down projection.
  std::optional<ConstMatrix> residual = {};
  // Its matrices are [S, K]. It is allowed neither with `skips_norm` nor with folded linears.
  SampleAffine sample_affine = {};
  // Applied to the products and their biases. It is allowed with no activation, gate, residual or
  // folded linear.
  std::optional<HeadTransform> heads = {};
  std::optional<HeadSaves> head_saves = {};  // Allowed only if the heads have a norm.
};

// Finds how norm_linear would run on the stream's SMs, and the workspace that it needs. Reads
// no tensor: of each pointer, only the alignment counts, and null passes as aligned.
Status plan_norm_linear(const NormLinearArguments& arguments, Plan& plan, Stream stream = nullptr);

// Enqueues the operation on `stream`, which belongs to the current device. It neither allocates
// device memory nor waits, and can be captured in a graph.
Status norm_linear(const NormLinearArguments& arguments, Workspace workspace, Stream stream);

// The fused kernel multiplies by weights into which the norm's affine and the bias are folded.
// norm_linear makes them in its workspace on every call. Weights that no longer change can be
// folded once instead. The results are for this build of the library, and not a format to store.
struct FoldArguments {
  Norm norm = {};
  ConstMatrix weight = {};               // [N, K]
  std::optional<ConstVector> bias = {};  // [N]
  Matrix folded_weight = {};             // Has the shape, dtype and layout of `weight`.
  Matrix terms = {};                     // [kFoldedTerms, N], in fp32.
};

// Enqueues one kernel. Returns kUnsupported for a device or a weight that cannot be fused.
Status fold(const FoldArguments& arguments, Stream stream);

}  // namespace freenorm
