// The kernels of each of norm_linear's paths, in their order.
#include "host/gemm/launch.h"

#include <algorithm>
#include <array>

#include "decode/decode_params.h"
#include "device/layout.h"
#include "host/norm_linear/call.h"
#include "host/runtime/cublaslt.h"
#include "host/runtime/cuda_check.h"
#include "streaming/fold/fold.h"
#include "streaming/streaming_norm.h"

namespace freenorm::detail {
namespace {

// Replaces the linears by folded ones in the workspace.
void fold_linears(NormLinearCall& call, const LazyWorkspace& parts) {
  std::array<FoldTask, kMaxLinears> tasks;
  for (std::size_t i = 0; i < call.linears.size(); ++i) {
    Linear& linear = call.linears[i];
    const ConstMatrix stored = as_stored(linear.weight);
    const Matrix packed{parts.weights.at(i), call.problem.dtype, stored.rows, stored.columns};
    FoldTask& task = tasks.at(i);
    task = {.weight = linear.weight,
            .bias = linear.bias.value_or(ConstVector{}),
            .folded = is_row_major(linear.weight) ? packed : packed.transposed(),
            .terms = {parts.terms.at(i), DType::kFloat32, kFoldedTerms, linear.weight.rows}};
    linear.weight = task.folded;
    if (!call.problem.only_scales) {
      // If the norm only scales, the terms say no more than the bias does.
      linear.terms = task.terms;
    }
  }
  check(launch_fold({tasks.data(), call.linears.size()}, call.norm, call.site.stream),
        "launching the fold");
}

ConstMatrix normalize(const NormLinearCall& call, RowBatch batch,
                      const NormThenGemmWorkspace& parts) {
  const ConstMatrix row_batch = batch.of(call.arguments.x);
  if (call.problem.skips_norm || row_batch.columns == 0) {
    return row_batch;
  }
  const Matrix normalized =
      with_aligned_rows(parts.normalized, call.problem.dtype, row_batch.rows, row_batch.columns);
  StreamingNormParams pass{
      .x = row_batch, .norm = call.norm, .output = normalized, .rest = parts.rest};
  if (is_present(call.arguments.sample_affine)) {
    pass.sample_affine =
        lower(call.arguments.norm, call.arguments.sample_affine, call.arguments.x.rows);
    pass.first_row = batch.first;
  }
  check(launch_streaming_norm(pass, call.site.stream), "launching the streaming norm");
  return normalized;
}

void run(NormLinearCall& call, const GemmConfig& config, void* workspace) {
  const LazyWorkspace parts = lay_out(call.problem, config, workspace);
  if (call.problem.needs_fold) {
    fold_linears(call, parts);
  }
  run_lazily(call, {config, parts.queues, call.arguments.x, {0, call.problem.m}});
}

void run(const NormLinearCall& call, const DecodeShape& shape, void* /*workspace*/) {
  const Launcher launcher(find_decode_kernel(call.problem.dtype, shape.columns),
                          DecodeShape::kThreads, shape.shared_bytes());
  DecodeParams params{};
  params.shape = shape;
  params.is_gated = call.arguments.is_gated;
  const int box_lines = call.problem.weights_transposed ? kBlockK : params.linear_columns();
  for (std::size_t i = 0; i < call.linears.size(); ++i) {
    const Linear& linear = call.linears[i];
    params.weights[i] = tensor_map(as_stored(linear.weight), box_lines, Promotion::kOneLine);
    params.outputs[i] = linear.output;
    params.preactivations[i] = linear.preactivation.value_or(Matrix{});
    params.terms[i] = call.terms_of(linear);
  }
  params.linears = call.problem.gemm_columns(shape.columns);
  params.x = tensor_map(call.arguments.x, shape.x_box_rows());
  params.norm = call.norm;
  params.k = static_cast<int>(call.arguments.x.columns);
  params.splits_norm = call.problem.splits_norm;
  params.activation = call.arguments.activation;
  params.weight_transposed = call.problem.weights_transposed;
  params.residual = call.arguments.residual.value_or(ConstMatrix{});
  std::array<void*, 1> arguments{&params};
  launcher.launch(params.linears.column_tiles() * shape.splits, shape.splits, arguments.data(),
                  call.site.stream);
  if (const auto heads = call.heads_of({0, call.arguments.x.rows})) {
    heads->transform_outputs();
  }
}

void run(const NormLinearCall& call, const NormThenGemmConfig& config, void* workspace) {
  if (!config.gemm) {
    for (const Linear& linear : call.linears) {
      require_suits_cublas("weight", as_stored(linear.weight));
    }
  }
  const NormThenGemmWorkspace parts = lay_out(config, workspace);
  for_each_row_batch(call.problem.m, config.row_batch_size, [&](RowBatch batch) {
    const ConstMatrix normalized = normalize(call, batch, parts);
    config.gemm ? run_normalized(call, {*config.gemm, parts.queues, normalized, batch}, parts)
                : run_apart(call, batch, normalized, parts);
  });
}

}  // namespace

void launch(const NormLinearArguments& arguments, const PreparedNormLinear& prepared,
            Workspace workspace, const Site& site) {
  if (prepared.problem.empty()) {
    return;
  }
  NormLinearCall call{arguments, prepared.problem, lower(arguments.norm), {}, site};
  call.linears.reserve(prepared.problem.widths.size());
  std::ranges::copy_if(arguments.linears, std::back_inserter(call.linears),
                       [](const Linear& linear) { return linear.weight.rows > 0; });
  std::visit([&](const auto& config) { run(call, config, workspace.data); }, prepared.config);
}

}  // namespace freenorm::detail
