// The kernels of each of norm_linear's paths, and the work that they do.
#include "host/norm_linear/cost.h"

#include <limits>

#include "host/cost/cublas.h"
#include "host/cost/decode.h"
#include "host/cost/gemm.h"

namespace freenorm::detail {
namespace {

ProductShape shape_of(const NormLinearProblem& problem, std::int64_t rows) {
  return {rows, problem.k, problem.n(), problem.weights_transposed};
}

// The epilogue for rows that are normalized already.
EpilogueWork plain_epilogue(const NormLinearProblem& problem, const CostParameters& fitted) {
  const double outputs = problem.is_gated ? 0.5 : 1;  // For each element of the product.
  return {.stored_bytes = kOperandBytes * (outputs + (problem.saves_preactivations ? 1 : 0)),
          .pipeline_bytes = real(problem.adds_residual ? kOperandBytes : 0),
          .hold = problem.has_terms ? fitted.column_terms : 0,
          .steps = outputs * (activation_time(problem.activation, fitted) +
                              (problem.is_gated ? fitted.activate : 0))};
}

// The epilogue that transforms heads. A rotation, with its swaps, costs about two activations.
EpilogueWork heads_epilogue(const NormLinearProblem& problem, const HeadsProblem& heads,
                            const CostParameters& fitted) {
  const double share = real(heads.columns) / real(problem.n());
  const int row_sums = heads.subtracts_mean ? 2 : heads.has_norm ? 1 : 0;
  EpilogueWork work = plain_epilogue(problem, fitted);
  work.stored_bytes += heads.saves ? share * kOperandBytes : 0;
  work.hold += share * row_sums * fitted.row_sums;
  work.steps += share * ((heads.has_norm ? fitted.column_terms : 0) +
                         (heads.layout.rotary_size > 0 ? 2 * fitted.activate : 0));
  return work;
}

// The time of the pass that transforms the heads where they lie, if there are any.
double heads_pass_time(const NormLinearProblem& problem, std::int64_t rows,
                       const CostModel& model) {
  const auto& heads = problem.heads;
  return heads ? model.pass_time(real(rows) * real(heads->columns) * kOperandBytes *
                                 (heads->saves ? 3 : 2))
               : 0;
}

// The time of our GEMM on a row batch that is normalized already, and of gathering its angles.
double own_gemm_time(const NormLinearProblem& problem, const NormThenGemmConfig& config,
                     const GemmConfig& gemm, const CostModel& model) {
  const EpilogueWork epilogue = problem.heads
                                    ? heads_epilogue(problem, *problem.heads, model.parameters)
                                    : plain_epilogue(problem, model.parameters);
  const auto angle_bytes = static_cast<double>(config.angle_bytes);
  return (angle_bytes > 0 ? model.pass_time(2 * angle_bytes) : 0) +
         gemm_time(shape_of(problem, config.row_batch_size), epilogue, gemm, model);
}

// The fold reads the weights and writes them again.
double fold_time(const NormLinearProblem& problem, const CostModel& model) {
  return model.pass_time(2 * shape_of(problem, problem.m).weight_bytes()) *
         (problem.weights_transposed ? model.parameters.fold_transposed : 1);
}

// The time of cuBLASLt's products for a row batch, and of the passes that finish them.
double linears_apart_time(const NormLinearProblem& problem, std::int64_t rows,
                          const CostModel& model) {
  double time = problem.has_fp32_product(true) ? 0 : heads_pass_time(problem, rows, model);
  std::int64_t first_column = 0;
  for (const std::int64_t n : problem.widths) {
    const bool is_fp32 =
        problem.has_fp32_product(problem.heads && first_column < problem.heads->columns);
    const int product_bytes = is_fp32 ? 4 : kOperandBytes;
    const CublasOutput output{product_bytes, problem.adds_residual ? kOperandBytes : 0};
    first_column += n;
    time += cublas_time({rows, problem.k, n, problem.weights_transposed}, output, model);
    if (is_fp32 || problem.second_pass != SecondPass::kNone) {
      time += model.pass_time(real(rows) * real(n) * (product_bytes + kOperandBytes));
    }
  }
  // A gate's pass reads two products, and writes one.
  const double gate_bytes = real(rows) * real(problem.widths.front()) * 3 * kOperandBytes;
  return time + (problem.is_gated ? model.pass_time(gate_bytes) : 0);
}

}  // namespace

double time_of(const NormLinearProblem& problem, const GemmConfig& lazy, const CostModel& model) {
  const CostParameters& fitted = model.parameters;
  EpilogueWork epilogue = plain_epilogue(problem, fitted);
  epilogue.measure = problem.subtracts_mean ? fitted.measure_layer : fitted.measure_rms;
  return (problem.needs_fold ? fold_time(problem, model) : 0) +
         gemm_time(shape_of(problem, problem.m), epilogue, lazy, model);
}

double time_of(const NormLinearProblem& problem, const DecodeShape& shape, const CostModel& model) {
  return decode_time(shape_of(problem, problem.m), shape,
                     {problem.gemm_columns(shape.columns).column_tiles(), problem.is_gated ? 2 : 1},
                     model) +
         heads_pass_time(problem, problem.m, model);
}

double time_of(const NormLinearProblem& problem, const NormThenGemmConfig& config,
               const CostModel& model) {
  if (!config.gemm && !problem.suits_cublas) {
    return std::numeric_limits<double>::infinity();
  }
  const std::int64_t rows = config.row_batch_size;
  const double norm_bytes =
      real(rows) * real(problem.k) * (problem.x_element_bytes + kOperandBytes);
  const double norm = problem.skips_norm ? 0 : model.pass_time(norm_bytes);
  const double linears = config.gemm ? own_gemm_time(problem, config, *config.gemm, model)
                                     : linears_apart_time(problem, rows, model);
  return real(ceil_div(problem.m, rows)) * (norm + linears);
}

double time_of(const NormLinearProblem& problem, const NormLinearChoice& choice,
               const CostModel& model) {
  return std::visit([&](const auto& config) { return time_of(problem, config, model); },
                    choice.config);
}

}  // namespace freenorm::detail
