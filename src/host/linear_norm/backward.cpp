// linear_norm_backward: validate, plan, launch.
#include "freenorm/backward.h"

#include <array>

#include "device/layout.h"
#include "gemm/epilogues/norm_backward_params.h"
#include "host/gemm/launch.h"
#include "host/linear_norm/operation.h"
#include "host/runtime/cublaslt.h"
#include "host/runtime/cuda_check.h"
#include "host/runtime/row_batches.h"
#include "streaming/streaming_backward.h"

namespace freenorm {
namespace detail {
namespace {

void run_fused(const LinearNormBackwardArguments& arguments, const LinearNormProblem& problem,
               const LinearNormFusedConfig& config, Workspace workspace, Stream stream) {
  std::array<ConstMatrix, kMaxLinears> grad_outputs;
  std::array<ConstMatrix, kMaxLinears> weights;
  std::size_t count = 0;
  for (const auto& [grad_output, weight] : arguments.linears) {
    if (weight.rows > 0) {
      grad_outputs.at(count) = grad_output;
      weights.at(count++) = weight.transposed();
    }
  }
  const GemmLauncher launcher(find_kernel<NormBackward>({problem.dtype, config.tile}));
  const LinearNormFusedWorkspace parts = lay_out(problem, config, workspace.data);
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
                   parts.mailboxes},
      .corrects_rounding = arguments.corrects_rounding,
      .adds_grad_sum = arguments.grad_sum.has_value(),
      .is_fp32 = is_fp32,
      .finishes_in_hold = finishes_in_hold};
  launcher.launch_gemm({.x = {grad_outputs.data(), count},
                        .weights = {weights.data(), count},
                        .schedule = config.schedule,
                        .queues = parts.queues,
                        .epilogue_params = &epilogue,
                        .epilogue_steps = epilogue.epilogue_steps(config.tile),
                        .extra = finishes_in_hold ? Extra::kMeasuring : Extra::kReloading},
                       stream);
}

void run_unfused(const LinearNormBackwardArguments& arguments, const LinearNormProblem& problem,
                 Workspace workspace, const Site& site) {
  const DeviceFacts device = site.device();
  for (const auto& [grad_output, weight] : arguments.linears) {
    require_suits_cublas("grad_output", grad_output);
    require_suits_cublas("weight", as_stored(weight));
  }
  const LinearNormUnfusedConfig config = unfused_config(problem);
  const LinearNormUnfusedWorkspace parts = lay_out(config, workspace.data);
  const bool in_chunks = allows_chunks(problem.n, arguments.normalized, arguments.grad_sum,
                                       arguments.grad_input, arguments.norm.weight);
  for_each_row_batch(problem.m, config.row_batch_size, [&](RowBatch batch) {
    const Matrix product = product_for(batch, arguments, problem, parts);
    std::optional<ConstMatrix> earlier;
    for (const auto& [grad_output, weight] : arguments.linears) {
      multiply(batch.of(grad_output), weight.transposed(), {}, product, parts.scratch, site,
               earlier);
      earlier = product;
    }
    check(launch_streaming_backward(
              {.grad_output = product,
               .x = batch.of(arguments.normalized),
               .is_normalized = true,
               .corrects_rounding = arguments.corrects_rounding,
               .rstd = static_cast<const float*>(arguments.rstd.data) + batch.first,
               .norm = lower(arguments.norm),
               .grad_sum = batch.of(arguments.grad_sum),
               .grad_input = batch.of(arguments.grad_input),
               .segment_sums = parts.segment_sums,
               .queues = parts.queues,
               .shared_bytes = device.shared_bytes},
              StreamingGrid::of(batch.rows, problem.n,
                                in_chunks ? Access::kChunks : Access::kElements, device.sm_count,
                                device.resident_clusters),
              site.stream),
          "launching the streaming backward pass");
  });
}

}  // namespace

PreparedLinearNorm prepare(const LinearNormBackwardArguments& arguments, Purpose purpose,
                           const Site& site) {
  validate(arguments, purpose);
  return PreparedLinearNorm::of(problem_of(arguments), arguments.request, purpose, site);
}

void launch(const LinearNormBackwardArguments& arguments, const PreparedLinearNorm& prepared,
            Workspace workspace, const Site& site) {
  if (prepared.fused) {
    run_fused(arguments, prepared.problem, *prepared.fused, workspace, site.stream);
  } else if (!prepared.problem.empty()) {
    run_unfused(arguments, prepared.problem, workspace, site);
  }
}

}  // namespace detail

Status plan_linear_norm_backward(const LinearNormBackwardArguments& arguments, Plan& plan,
                                 Stream stream) {
  return detail::plan_operation(arguments, plan, stream);
}

Status linear_norm_backward(const LinearNormBackwardArguments& arguments, Workspace workspace,
                            Stream stream) {
  return detail::run_operation(arguments, workspace, stream);
}

}  // namespace freenorm
