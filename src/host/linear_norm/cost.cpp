// The kernels of each path of linear_norm and its backward, and the work that they do.
#include "host/linear_norm/cost.h"

#include "host/cost/cublas.h"
#include "host/cost/gemm.h"

namespace freenorm::detail {
namespace {

EpilogueWork forward_epilogue(const LinearNormProblem& problem, const CostParameters& fitted) {
  const int saved_bytes = problem.saves_normalized ? kOperandBytes : 0;
  return {.stored_bytes = real(kOperandBytes + saved_bytes),
          .loaded_bytes = real(problem.addend_bytes - saved_bytes),
          .pipeline_bytes = real(problem.stream_bytes),
          .hold = fitted.row_sums,
          .steps = fitted.column_terms,
          .exchange_rounds = 1};
}

// Dropout and a scale each take about as long as applying a vector.
EpilogueWork block_epilogue(const LinearNormProblem& problem, const BlockOptions& block,
                            const CostParameters& fitted) {
  const auto count = [](auto... flags) { return ((flags ? 1 : 0) + ...); };
  const int norms = count(block.has_norm, block.has_branch_norm);
  const int vectors = count(block.has_dropout, block.has_scale) +
                      2 * count(block.has_branch_norm, block.has_fp32_output);
  return {
      .stored_bytes = real((block.has_16_bit_output ? kOperandBytes : 0) + problem.addend_bytes),
      .pipeline_bytes = real(problem.stream_bytes),
      .hold = norms * fitted.row_sums + vectors * fitted.column_terms,
      .steps = block.has_16_bit_output ? fitted.column_terms : 0,
      .exchange_rounds = norms};
}

// The normalized rows come through the pipeline, and the steps load the sum's gradient.
EpilogueWork backward_epilogue(const LinearNormProblem& problem, TileShape tile,
                               const CostParameters& fitted) {
  return {.stored_bytes = real(problem.result_bytes),
          .loaded_bytes = real(problem.addend_bytes - problem.result_bytes),
          .pipeline_bytes = kOperandBytes,
          .hold = fitted.row_sums + (problem.has_gain ? fitted.column_terms : 0),
          .steps = fitted.column_terms + (keeps_rows_in_registers(tile) ? 0 : fitted.revisit),
          .exchange_rounds = problem.corrects_rounding ? 2 : 1};
}

}  // namespace

double time_of(const LinearNormProblem& problem, const LinearNormFusedConfig& config,
               const CostModel& model) {
  const CostParameters& fitted = model.parameters;
  const EpilogueWork epilogue = problem.is_backward
                                    ? backward_epilogue(problem, config.tile, fitted)
                                : problem.block ? block_epilogue(problem, *problem.block, fitted)
                                                : forward_epilogue(problem, fitted);
  const bool makes_mask = problem.block && problem.block->has_dropout;
  return (makes_mask ? fitted.launch : 0) +
         gemm_time({problem.m, problem.k, problem.n, problem.weight_transposed}, epilogue, config,
                   model);
}

double time_of(const LinearNormProblem& problem, const LinearNormUnfusedConfig& config,
               const CostModel& model) {
  const std::int64_t rows = config.row_batch_size;
  // Each linear after the first adds to the product. They are taken to have equal parts of K.
  const ProductShape each{rows, problem.k / problem.linears, problem.n, problem.weight_transposed};
  const int bytes = size_of(problem.product_dtype());
  const double products = cublas_time(each, {bytes}, model) +
                          (problem.linears - 1) * cublas_time(each, {2 * bytes}, model);
  const int element_bytes = bytes + kOperandBytes + problem.stream_bytes + problem.addend_bytes;
  const double norm = model.pass_time(each.elements() * element_bytes) +
                      (problem.is_backward ? model.parameters.backward_pass_start
                                           : model.parameters.forward_pass_start);
  return real(ceil_div(problem.m, rows)) * (products + norm);
}

double time_of(const LinearNormProblem& problem, const LinearNormChoice& choice,
               const CostModel& model) {
  return choice.fused ? time_of(problem, *choice.fused, model)
                      : time_of(problem, unfused_config(problem), model);
}

}  // namespace freenorm::detail
