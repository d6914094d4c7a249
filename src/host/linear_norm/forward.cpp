// linear_norm: validate, plan, launch.
#include "device/layout.h"
#include "gemm/epilogues/post_norm_params.h"
#include "host/gemm/launch.h"
#include "host/linear_norm/operation.h"
#include "host/runtime/cublaslt.h"
#include "host/runtime/cuda_check.h"
#include "host/runtime/row_batches.h"
#include "streaming/streaming_norm.h"
#include "streaming/unfused_epilogue.h"

namespace freenorm {
namespace detail {
namespace {

Finish finish_of(const LinearNormArguments& arguments) {
  if (arguments.post_residual) {
    return Finish::kWithAddend;
  }
  if (arguments.norm.bias) {
    return Finish::kGainAndBias;
  }
  return arguments.norm.weight ? Finish::kGain : Finish::kPlain;
}

ResidualStreamParams stream_of(const LinearNormArguments& arguments, TileShape tile) {
  const auto is_fp32 = [](const auto& view) { return view && view->dtype == DType::kFloat32; };
  const std::optional<Matrix>& first = arguments.sum ? arguments.sum : arguments.sum_copy;
  return {.residual = optional_map(arguments.residual, tile.rows),
          .sums = {optional_map(first, tile.rows), optional_map(arguments.sum_copy, tile.rows)},
          .adds_residual = arguments.residual.has_value(),
          .stores_sum = first.has_value(),
          .stores_sum_twice = arguments.sum && arguments.sum_copy,
          .is_fp32 = is_fp32(arguments.residual) || is_fp32(first)};
}

void run_fused(const LinearNormArguments& arguments, const LinearNormFusedConfig& config,
               const LinearNormFusedWorkspace& parts, Stream stream) {
  const GemmLauncher launcher(find_kernel<PostNorm>({arguments.x.dtype, config.tile}));
  PostNormParams epilogue{
      .output = tensor_map(arguments.output, kWarpRows),
      .addend = optional_map(arguments.post_residual, kWarpRows),
      .normalized = optional_map(arguments.normalized, kWarpRows),
      .stream = stream_of(arguments, config.tile),
      .norm = lower(arguments.norm),
      .bias = arguments.bias.value_or(ConstVector{}),
      .exchange = {config.transport, static_cast<int>(arguments.weight.rows), parts.mailboxes},
      .mean = floats_of(arguments.mean),
      .rstd = floats_of(arguments.rstd),
      .statistics_rows = arguments.mean || arguments.rstd ? static_cast<int>(arguments.x.rows) : 0,
      .finish = finish_of(arguments),
      .stores_normalized = arguments.normalized.has_value()};
  const bool has_stream = epilogue.stream.adds_residual || epilogue.stream.stores_sum;
  launcher.launch_gemm({.x = {&arguments.x, 1},
                        .weights = {&arguments.weight, 1},
                        .schedule = config.schedule,
                        .queues = parts.queues,
                        .epilogue_params = &epilogue,
                        .epilogue_steps = epilogue.epilogue_steps(config.tile),
                        .extra = has_stream ? Extra::kResidual : Extra::kNothing},
                       stream);
}

// The normalized rows are rounded once, as PyTorch's product is. The fp32 residual stream is never
// rounded.
void run_fused_then_add(const LinearNormArguments& arguments, const LinearNormFusedConfig& config,
                        const LinearNormFusedWorkspace& parts, Stream stream) {
  LinearNormArguments bare = arguments;
  bare.output = std::exchange(bare.normalized, {})
                    .value_or(with_aligned_rows(parts.normalized, arguments.x.dtype,
                                                arguments.x.rows, arguments.weight.rows));
  bare.norm = {.kind = arguments.norm.kind, .eps = arguments.norm.eps};
  const ConstMatrix post_residual = std::exchange(bare.post_residual, {}).value_or(ConstMatrix{});
  run_fused(bare, config, parts, stream);
  const NormParams norm = lower(arguments.norm);
  check(launch_unfused_epilogue({.product = bare.output,
                                 .terms = {.scale = norm.weight, .offset = norm.bias},
                                 .scale_offset = norm.gain_offset,
                                 .output = arguments.output,
                                 .residual = post_residual},
                                stream),
        "launching the sum with post_residual");
}

void run_unfused(const LinearNormArguments& arguments, const LinearNormProblem& problem,
                 Workspace workspace, const Site& site) {
  const LinearNormUnfusedConfig config = unfused_config(problem);
  const LinearNormUnfusedWorkspace parts = lay_out(config, workspace.data);
  for_each_row_batch(problem.m, config.row_batch_size, [&](RowBatch batch) {
    const Matrix product = with_aligned_rows(parts.product, DType::kFloat32, batch.rows, problem.n);
    multiply(batch.of(arguments.x), arguments.weight, {}, product, parts.scratch, site);
    check(launch_streaming_norm({.x = product,
                                 .bias = arguments.bias.value_or(ConstVector{}),
                                 .residual = batch.of(arguments.residual),
                                 .norm = lower(arguments.norm),
                                 .post_residual = batch.of(arguments.post_residual),
                                 .output = batch.of(arguments.output),
                                 .sum = batch.of(arguments.sum),
                                 .normalized = batch.of(arguments.normalized),
                                 .sum_copy = batch.of(arguments.sum_copy),
                                 .mean = floats_of(arguments.mean, batch.first),
                                 .rstd = floats_of(arguments.rstd, batch.first)},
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
    const LinearNormFusedWorkspace parts = lay_out(problem, config, workspace.data);
    problem.has_fp32_output ? run_fused_then_add(arguments, config, parts, site.stream)
                            : run_fused(arguments, config, parts, site.stream);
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
