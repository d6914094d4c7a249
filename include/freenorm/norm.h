// LayerNorm and RMSNorm on their own.
#pragma once

#include <cstdint>
#include <optional>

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

// sum = x + residual;  output = norm(sum)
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
};

// Enqueues one kernel on `stream`, which belongs to the current device.
Status normalize(const NormalizeArguments& arguments, Stream stream);

}  // namespace freenorm
