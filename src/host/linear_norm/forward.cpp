// linear_norm: validate, plan, launch.
#include "device/layout.h"
#include "freenorm/linear_norm.h"
#include "gemm/epilogues/post_norm_params.h"
#include "host/gemm/launch.h"
#include "host/gemm/operation.h"
#include "host/linear_norm/planner.h"
#include "host/runtime/cublaslt.h"
#include "host/runtime/cuda_check.h"
#include "host/runtime/workspace.h"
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
               Workspace workspace, Stream stream) {
  const GemmLauncher launcher(arguments.x.dtype == DType::kBFloat16
                                  ? post_norm_kernel_bf16(config.tile)
                                  : post_norm_kernel_fp16(config.tile));
  PostNormParams epilogue{
      .output = tensor_map(arguments.output, kWarpRows),
      .addend = optional_map(arguments.post_residual, kWarpRows),
      .normalized = optional_map(arguments.normalized, kWarpRows),
      .stream = stream_of(arguments, config.tile),
      .norm = lower(arguments.norm),
      .bias = arguments.bias.value_or(ConstVector{}),
      .exchange = {config.transport, static_cast<int>(arguments.weight.rows), workspace.data},
      .mean = floats_of(arguments.mean),
      .rstd = floats_of(arguments.rstd),
      .statistics_rows = arguments.mean || arguments.rstd ? static_cast<int>(arguments.x.rows) : 0,
      .finish = finish_of(arguments),
      .stores_normalized = arguments.normalized.has_value()};
  const bool has_stream = epilogue.stream.adds_residual || epilogue.stream.stores_sum;
  launcher.launch_gemm({.x = {&arguments.x, 1},
                        .weights = {&arguments.weight, 1},
                        .schedule = config.schedule,
                        .epilogue_params = &epilogue,
                        .epilogue_steps = epilogue.epilogue_steps(config.tile),
                        .extra = has_stream ? Extra::kResidual : Extra::kNothing,
                        .mode = launch_mode_for(config.transport)},
                       stream);
}

// The normalized rows are rounded once, as PyTorch's product is. The fp32 residual stream is never
// rounded.
void run_fused_then_add(const LinearNormArguments& arguments, const LinearNormProblem& problem,
                        const LinearNormFusedConfig& config, Workspace workspace, Stream stream) {
  WorkspaceAllocator parts(workspace);
  LinearNormArguments bare = arguments;
  bare.output = std::exchange(bare.normalized, {})
                    .value_or(with_aligned_rows(parts.allocate(normalized_bytes(problem)),
                                                arguments.x.dtype, problem.m, problem.n));
  bare.norm = {.kind = arguments.norm.kind, .eps = arguments.norm.eps};
  const ConstMatrix post_residual = std::exchange(bare.post_residual, {}).value_or(ConstMatrix{});
  run_fused(bare, config, parts.allocate_workspace(workspace.bytes - parts.used()), stream);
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
                 Workspace workspace, Stream stream) {
  const LinearNormUnfusedConfig config = unfused_config(problem);
  WorkspaceAllocator parts(workspace);
  void* product_data = parts.allocate(config.product_bytes);
  const Workspace scratch = parts.allocate_workspace(config.scratch_bytes);
  for (std::int64_t first = 0; first < problem.m; first += config.row_batch_size) {
    const std::int64_t rows = std::min(config.row_batch_size, problem.m - first);
    const auto row_batch = [&](auto matrix) { return rows_of(matrix, first, rows); };
    const Matrix product = with_aligned_rows(product_data, DType::kFloat32, rows, problem.n);
    multiply(row_batch(arguments.x), arguments.weight, {}, product, scratch, stream);
    check(launch_streaming_norm(
              {.x = product,
               .bias = arguments.bias.value_or(ConstVector{}),
               .residual = row_batch(arguments.residual.value_or(ConstMatrix{})),
               .norm = lower(arguments.norm),
               .post_residual = row_batch(arguments.post_residual.value_or(ConstMatrix{})),
               .output = row_batch(arguments.output),
               .sum = row_batch(arguments.sum.value_or(Matrix{})),
               .normalized = row_batch(arguments.normalized.value_or(Matrix{})),
               .sum_copy = row_batch(arguments.sum_copy.value_or(Matrix{})),
               .mean = floats_of(arguments.mean, first),
               .rstd = floats_of(arguments.rstd, first)},
              stream),
          "launching the streaming norm");
  }
}

void launch(const LinearNormArguments& arguments, const LinearNormProblem& problem,
            const LinearNormChoice& choice, Workspace workspace, Stream stream) {
  if (choice.fused && problem.has_fp32_output) {
    run_fused_then_add(arguments, problem, *choice.fused, workspace, stream);
  } else if (choice.fused) {
    run_fused(arguments, *choice.fused, workspace, stream);
  } else {
    run_unfused(arguments, problem, workspace, stream);
  }
}

}  // namespace
}  // namespace detail

Status plan_linear_norm(const LinearNormArguments& arguments, Plan& plan) {
  return detail::plan_gemm_operation(arguments, plan);
}

Status linear_norm(const LinearNormArguments& arguments, Workspace workspace, Stream stream) {
  return detail::run_gemm_operation(arguments, workspace, stream, detail::launch);
}

}  // namespace freenorm
