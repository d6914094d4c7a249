// LayerNorm and RMSNorm on their own.
#pragma once

#include <cstdint>
#include <optional>

#include "freenorm/dropout.h"
#include "freenorm/status.h"
#include "freenorm/views.h"

namespace freenorm {

enum class NormKind : std::uint8_t { kRms, kLayer };

// A norm over each row. The parameters may have any dtype, and are applied in fp32.
struct Norm {
  NormKind kind = NormKind::kRms;
  std::optional<ConstVector> weight = {};
  std::optional<ConstVector> bias = {};
  float eps = 1e-5F;
  bool zero_centered = false;  // The gain is 1 + weight.
};

// A sample is a run of adjacent rows. A matrix with a row for each of S samples divides the call's
// M rows evenly among them, so S must divide M. With S = 1, its one row serves the whole call. All
// such matrices of a call that have more than one row have the same number. They have a column
// stride of 1, and any dtype.

// A norm's weight and bias for each sample, as in adaLN. Each that is present takes the place of
// the norm's own, which must be absent. `zero_centered` applies to this weight too.
struct SampleAffine {
  std::optional<ConstMatrix> weight = {};  // [S, N]
  std::optional<ConstMatrix> bias = {};    // [S, N]
};

// What happens to a term before the residual is added: branch(t) = dropout(norm(t)) * scale
//
// Each of the three may be left out.
struct Branch {
  std::optional<Norm> norm = {};
  Dropout dropout = {};
  // [S, N] or [S, 1]. So it is LayerScale, DropPath or adaLN's gate.
  std::optional<ConstMatrix> scale = {};
};

// What a backward pass needs of a branch that has a norm, or whose scale gets a gradient.
struct BranchSaves {
  // [M, N]: the normalized rows of the branch's norm or, if it has none, the term itself.
  std::optional<Matrix> rows = {};
  std::optional<Vector> rstd = {};  // [M], in fp32. It is allowed only with a norm.
};

// sum = branch(x) + residual;  output = norm(sum)
//
// All matrices have one shape, a column stride of 1, and any dtype. Outputs overlap nothing.
struct NormalizeArguments {
  ConstMatrix x = {};
  Norm norm = {};
  std::optional<ConstMatrix> residual = {};
  Matrix output = {};
  std::optional<Matrix> sum = {};
  // `normalized`, `mean` and `rstd` save what the calls in backward.h need.
  std::optional<Matrix> normalized = {};
  std::optional<Vector> mean = {};  // [M], in fp32. Zero for an RMSNorm.
  std::optional<Vector> rstd = {};  // [M], in fp32.
  Branch branch = {};
  BranchSaves branch_saves = {};
  SampleAffine sample_affine = {};
  std::optional<Matrix> output_copy = {};  // The output again, in another dtype.
  // The output is the sum. There is then no affine, and none of `sum`, `normalized`, `mean`, `rstd`
  // and `output_copy`.
  bool skips_norm = false;
};

// Enqueues one kernel on `stream`, which belongs to the current device.
Status normalize(const NormalizeArguments& arguments, Stream stream);

}  // namespace freenorm
