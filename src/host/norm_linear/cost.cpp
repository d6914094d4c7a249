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

// The fold reads the weights and writes them again.
double fold_time(const NormLinearProblem& problem, const CostModel& model) {
  return model.pass_time(2 * shape_of(problem, problem.m).weight_bytes()) *
         (problem.weights_transposed ? model.parameters.fold_transposed : 1);
}

// The time of cuBLASLt's products for a row batch, and of the passes that finish them.
double linears_apart_time(const NormLinearProblem& problem, std::int64_t rows,
                          const CostModel& model) {
  const int product_bytes = problem.second_pass == SecondPass::kFromFp32 ? 4 : kOperandBytes;
  const CublasOutput output{product_bytes, problem.adds_residual ? kOperandBytes : 0};
  double time = 0;
  for (const std::int64_t n : problem.widths) {
    time += cublas_time({rows, problem.k, n, problem.weights_transposed}, output, model);
    if (problem.second_pass != SecondPass::kNone) {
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
                     model);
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
  const double linears =
      config.gemm ? gemm_time(shape_of(problem, rows), plain_epilogue(problem, model.parameters),
                              *config.gemm, model)
                  : linears_apart_time(problem, rows, model);
  return real(ceil_div(problem.m, rows)) * (norm + linears);
}

double time_of(const NormLinearProblem& problem, const NormLinearChoice& choice,
               const CostModel& model) {
  return std::visit([&](const auto& config) { return time_of(problem, config, model); },
                    choice.config);
}

}  // namespace freenorm::detail
