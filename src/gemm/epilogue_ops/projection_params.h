// The outputs of several linears and what is applied to them, lowered for a kernel.
#pragma once

#include "gemm/epilogue_ops/activated_output_params.h"
#include "norm/column_terms.h"

namespace freenorm::detail {

struct ProjectionParams {
  CUtensorMap outputs[kMaxLinears];  // A box is one panel.
  ActivatedOutputParams activation;
  ColumnTerms terms[kMaxLinears];
  bool has_scales;   // Every linear has the `scale` term.
  bool has_offsets;  // At least one linear has the `offset` term.
};

}  // namespace freenorm::detail
