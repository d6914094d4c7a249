// What remains of a norm's affine and a linear's bias once they are folded into its weights.
#pragma once

#include "freenorm/views.h"

namespace freenorm::detail {

// y = rstd * (x @ weight.T - mean * sum) * scale + offset
//
// Each term has one value per output column, or size zero if it has no effect.
struct ColumnTerms {
  ConstVector sum = {};
  ConstVector scale = {};
  ConstVector offset = {};
};

// The rows of the fp32 matrix in which a fold leaves the terms.
enum TermRow : std::uint8_t { kSumRow, kScaleRow, kOffsetRow };

}  // namespace freenorm::detail
