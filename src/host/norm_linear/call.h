// What the paths of norm_linear share, and the functions that launch its products.
#pragma once

#include <optional>
#include <vector>

#include "host/heads/projection.h"
#include "host/norm_linear/operation.h"
#include "host/runtime/row_batches.h"

namespace freenorm::detail {

// One valid call that has something to compute.
struct NormLinearCall {
  const NormLinearArguments& arguments;
  const NormLinearProblem& problem;
  NormParams norm;
  std::vector<Linear> linears;  // Only those that have outputs.
  Site site;

  [[nodiscard]] std::optional<HeadProjection> heads_of(RowBatch batch) const {
    if (!arguments.heads || !problem.heads) {
      return std::nullopt;
    }
    return HeadProjection(*arguments.heads, arguments.head_saves, *problem.heads, linears, batch,
                          site.stream);
  }

  [[nodiscard]] ColumnTerms terms_of(const Linear& linear) const {
    if (!linear.terms) {
      return {.offset = linear.bias.value_or(ConstVector{})};
    }
    const auto row = [&terms = *linear.terms](TermRow index, bool has_effect) {
      return has_effect ? ConstVector{rows_of(terms, index, 1).data, terms.dtype, terms.columns}
                        : ConstVector{};
    };
    return {row(kSumRow, norm.subtracts_mean), row(kScaleRow, problem.dtype == DType::kFloat16),
            row(kOffsetRow, !problem.needs_fold || linear.bias || norm.bias.size > 0)};
  }
};

inline Linear row_batch_of(Linear linear, RowBatch batch) {
  linear.output = batch.of(linear.output);
  if (linear.preactivation) {
    linear.preactivation = batch.of(linear.preactivation);
  }
  return linear;
}

// One launch of our GEMM.
struct OwnGemm {
  const GemmConfig& config;
  void* queues;
  ConstMatrix x;  // Stands for the rows of `batch`.
  RowBatch batch;
};

// Runs our GEMM with the norm inside it.
void run_lazily(const NormLinearCall& call, const OwnGemm& gemm);

// Runs our GEMM on rows that are normalized already. It gathers any angles into `parts`.
void run_normalized(const NormLinearCall& call, const OwnGemm& gemm,
                    const NormThenGemmWorkspace& parts);

// Runs cuBLASLt on such rows, and then the passes that finish its products.
void run_apart(const NormLinearCall& call, RowBatch batch, const ConstMatrix& normalized,
               const NormThenGemmWorkspace& parts);

}  // namespace freenorm::detail
