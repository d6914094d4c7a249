// linear_norm: validate, plan, launch.
#include "device/layout.h"
#include "host/linear_norm/fused.h"
#include "host/linear_norm/operation.h"
#include "host/runtime/cublaslt.h"
#include "host/runtime/cuda_check.h"
#include "host/runtime/row_batches.h"
#include "streaming/streaming_norm.h"

namespace freenorm {
namespace detail {
namespace {

void run_unfused(const LinearNormArguments& arguments, const LinearNormProblem& problem,
                 Workspace workspace, const Site& site) {
  const LinearNormUnfusedConfig config = unfused_config(problem);
  const LinearNormUnfusedWorkspace parts = lay_out(config, workspace.data);
  const auto affine = is_present(arguments.sample_affine)
                          ? std::optional(lower(arguments.norm, arguments.sample_affine, problem.m))
                          : std::nullopt;
  const bool is_rounded = problem.product != UnfusedProduct::kFp32;
  for_each_row_batch(problem.m, config.row_batch_size, [&](RowBatch batch) {
    const Matrix product = product_for(batch, arguments, problem, parts);
    multiply(batch.of(arguments.x), arguments.weight, is_rounded ? arguments.bias : std::nullopt,
             product, parts.scratch, site);
    check(launch_streaming_norm(
              {.x = product,
               .bias = is_rounded ? ConstVector{} : arguments.bias.value_or(ConstVector{}),
               .residual = batch.of(arguments.residual),
               .norm = lower(arguments.norm),
               .post_residual = batch.of(arguments.post_residual),
               .output = batch.of(arguments.output),
               .sum = batch.of(arguments.sum),
               .normalized = batch.of(arguments.normalized),
               .sum_copy = batch.of(arguments.sum_copy),
               .mean = floats_of(arguments.mean, batch.first),
               .rstd = floats_of(arguments.rstd, batch.first),
               .branch = lower(arguments.branch, problem.m),
               .branch_rows = batch.of(arguments.branch_saves.rows),
               .branch_rstd = floats_of(arguments.branch_saves.rstd, batch.first),
               .sample_affine = affine,
               .output_copy = batch.of(arguments.output_copy),
               .skips_norm = arguments.skips_norm,
               .first_row = batch.first},
              site.stream),
          "launching the streaming norm");
  });
}

}  // namespace

PreparedLinearNorm prepare(const LinearNormArguments& arguments, Purpose purpose,
                           const Site& site) {
  validate(arguments, purpose);
  return PreparedLinearNorm::of(problem_of(arguments), arguments.request, purpose, site);
}

void launch(const LinearNormArguments& arguments, const PreparedLinearNorm& prepared,
            Workspace workspace, const Site& site) {
  const LinearNormProblem& problem = prepared.problem;
  if (prepared.fused) {
    const LinearNormFusedConfig& config = *prepared.fused;
    (problem.block ? launch_block : launch_post_norm)(
        arguments, config, lay_out(problem, config, workspace.data), site.stream);
  } else if (!problem.empty()) {
    run_unfused(arguments, problem, workspace, site);
  }
}

}  // namespace detail

Status plan_linear_norm(const LinearNormArguments& arguments, Plan& plan, Stream stream) {
  return detail::plan_operation(arguments, plan, stream);
}

Status linear_norm(const LinearNormArguments& arguments, Workspace workspace, Stream stream) {
  return detail::run_operation(arguments, workspace, stream);
}

}  // namespace freenorm
