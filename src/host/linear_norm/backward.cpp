// linear_norm_backward: validate, plan, launch.
#include "freenorm/backward.h"

#include <vector>

#include "device/layout.h"
#include "gemm/epilogues/norm_backward_params.h"
#include "host/gemm/launch.h"
#include "host/gemm/operation.h"
#include "host/linear_norm/planner.h"
#include "host/runtime/cublaslt.h"
#include "host/runtime/cuda_check.h"
#include "host/runtime/workspace.h"
#include "streaming/streaming_backward.h"

namespace freenorm {
namespace detail {
namespace {

void run_fused(const LinearNormBackwardArguments& arguments, const LinearNormProblem& problem,
               const LinearNormFusedConfig& config, Workspace workspace, Stream stream) {
  std::vector<ConstMatrix> grad_outputs;
  std::vector<ConstMatrix> weights;
  for (const auto& [grad_output, weight] : arguments.linears) {
    if (weight.rows > 0) {
      grad_outputs.push_back(grad_output);
      weights.push_back(weight.transposed());
    }
  }
  const GemmLauncher launcher(weights.front().dtype == DType::kBFloat16
                                  ? norm_backward_kernel_bf16(config.tile)
                                  : norm_backward_kernel_fp16(config.tile));
  const bool is_fp32 = arguments.grad_input.dtype == DType::kFloat32;
  // Up to this K, memory sets the speed, and the tensor cores can afford to wait.
  constexpr std::int64_t kSmallK = 512;
  const bool finishes_in_hold = !keeps_rows_in_registers(config.tile) &&
                                config.transport == Transport::kNone && !is_fp32 &&
                                problem.k <= kSmallK;
  NormBackwardParams epilogue{
      .normalized_slabs = tensor_map(arguments.normalized, config.tile.rows),
      .normalized_panels = tensor_map(arguments.normalized, kWarpRows),
      .grad_sum = optional_map(arguments.grad_sum, kWarpRows),
      .output = tensor_map(arguments.grad_input, kWarpRows),
      .rstd = arguments.rstd,
      .norm = lower(arguments.norm),
      .exchange = {config.transport, static_cast<int>(arguments.normalized.columns),
                   workspace.data},
      .corrects_rounding = arguments.corrects_rounding,
      .adds_grad_sum = arguments.grad_sum.has_value(),
      .is_fp32 = is_fp32,
      .finishes_in_hold = finishes_in_hold};
  launcher.launch_gemm({.x = grad_outputs,
                        .weights = weights,
                        .schedule = config.schedule,
                        .epilogue_params = &epilogue,
                        .epilogue_steps = epilogue.epilogue_steps(config.tile),
                        .extra = finishes_in_hold ? Extra::kMeasuring : Extra::kReloading,
                        .mode = launch_mode_for(config.transport)},
                       stream);
}

void run_unfused(const LinearNormBackwardArguments& arguments, const LinearNormProblem& problem,
                 const DeviceFacts& device, Workspace workspace, Stream stream) {
  for (const auto& [grad_output, weight] : arguments.linears) {
    require_suits_cublas("grad_output", grad_output);
    require_suits_cublas("weight", as_stored(weight));
  }
  const LinearNormUnfusedConfig config = unfused_config(problem);
  WorkspaceAllocator parts(workspace);
  void* product_data = parts.allocate(config.product_bytes);
  const Workspace scratch = parts.allocate_workspace(config.scratch_bytes);
  auto* segment_sums = parts.allocate<SegmentSums>(config.segment_sums_bytes);
  const bool in_chunks = allows_chunks(problem.n, arguments.normalized, arguments.grad_sum,
                                       arguments.grad_input, arguments.norm.weight);
  for (std::int64_t first = 0; first < problem.m; first += config.row_batch_size) {
    const std::int64_t rows = std::min(config.row_batch_size, problem.m - first);
    const auto row_batch = [&](auto matrix) { return rows_of(matrix, first, rows); };
    const Matrix product = with_aligned_rows(product_data, DType::kFloat32, rows, problem.n);
    std::optional<ConstMatrix> earlier;
    for (const auto& [grad_output, weight] : arguments.linears) {
      multiply(row_batch(grad_output), weight.transposed(), {}, product, scratch, stream, earlier);
      earlier = product;
    }
    check(launch_streaming_backward(
              {.grad_output = product,
               .x = row_batch(arguments.normalized),
               .is_normalized = true,
               .corrects_rounding = arguments.corrects_rounding,
               .rstd = static_cast<const float*>(arguments.rstd.data) + first,
               .norm = lower(arguments.norm),
               .grad_sum = row_batch(arguments.grad_sum.value_or(ConstMatrix{})),
               .grad_input = row_batch(arguments.grad_input),
               .segment_sums = segment_sums,
               .shared_bytes = device.shared_bytes},
              StreamingGrid::of(rows, problem.n, in_chunks, device.sm_count, device.is_hopper()),
              stream),
          "launching the streaming backward pass");
  }
}

void launch(const LinearNormBackwardArguments& arguments, const LinearNormProblem& problem,
            const LinearNormChoice& choice, Workspace workspace, Stream stream) {
  if (choice.fused) {
    run_fused(arguments, problem, *choice.fused, workspace, stream);
  } else {
    run_unfused(arguments, problem, current_device_facts(), workspace, stream);
  }
}

}  // namespace
}  // namespace detail

Status plan_linear_norm_backward(const LinearNormBackwardArguments& arguments, Plan& plan) {
  return detail::plan_gemm_operation(arguments, plan);
}

Status linear_norm_backward(const LinearNormBackwardArguments& arguments, Workspace workspace,
                            Stream stream) {
  return detail::run_gemm_operation(arguments, workspace, stream, detail::launch);
}

}  // namespace freenorm
