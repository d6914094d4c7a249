// Lowers the arguments, leaving out what no wanted gradient needs. The inputs that remain decide
// how many threads have room in shared memory.
#include "host/normalize/block_planner.h"

#include "host/runtime/workspace.h"
#include "norm/branch_params.h"

namespace freenorm::detail {
namespace {

using Arguments = NormalizeBackwardArguments;
using Params = BlockBackwardParams;
using Kind = ParameterSums::Kind;

// One stage with this many bytes of rows keeps DRAM busy, so a CTA takes no second one.
constexpr std::int64_t kFullStageBytes = std::int64_t{32} * 1024;

// The vectors of each sample, or the one that they share, as a BlockInput holds them.
ConstMatrix per_sample(const std::optional<ConstVector>& shared,
                       const std::optional<ConstMatrix>& own = {}) {
  ConstMatrix vectors = shared ? as_row(*shared) : own.value_or(ConstMatrix{});
  vectors.row_stride = vectors.rows > 1 ? vectors.row_stride : 0;
  return vectors;
}

ParameterSums sums_of(const std::optional<Vector>& shared, const std::optional<Matrix>& own = {}) {
  if (shared) {
    return {Kind::kColumns, {shared->data, shared->dtype, 1, shared->size}};
  }
  if (!own || own->rows == 0) {
    return {};
  }
  return {own->rows > 1       ? Kind::kSamples
          : own->columns == 1 ? Kind::kNumber
                              : Kind::kColumns,
          *own};
}

// The number of samples in the matrices that have several, or 1.
std::int64_t samples_in(const Arguments& arguments) {
  const auto most_rows = [](const auto&... each) {
    return std::max({std::int64_t{1}, (each ? each->rows : 1)...});
  };
  return most_rows(arguments.sample_affine.weight, arguments.grad_sample_weight,
                   arguments.grad_sample_bias, arguments.branch.branch.scale);
}

bool needs_grad_term(const Arguments& arguments) {
  return arguments.branch.grad_term || arguments.grad_bias;
}

bool needs_branch(const Arguments& arguments) {
  const BranchBackward& branch = arguments.branch;
  return needs_grad_term(arguments) || branch.grad_scale || branch.grad_norm_weight ||
         branch.grad_norm_bias;
}

RowBackwardParams row_backward(const Norm& norm, bool is_normalized, std::int64_t columns) {
  return {.corrects_rounding = is_normalized,
          .subtracts_mean = norm.kind == NormKind::kLayer,
          .eps = norm.eps,
          .count = static_cast<float>(columns)};
}

void lower_norm(const Arguments& arguments, Params& params) {
  const Norm& norm = arguments.norm;
  const ConstMatrix& x = arguments.x;
  params.norm = {.is_present = true,
                 .needs_grad_input =
                     arguments.grad_input || arguments.grad_input_copy || needs_branch(arguments),
                 .gain_offset = norm.zero_centered ? 1.0F : 0.0F,
                 .mean = floats_of(arguments.mean),
                 .rstd = static_cast<const float*>(arguments.rstd.data),
                 .backward = row_backward(norm, arguments.is_normalized, x.columns)};
  auto& inputs = params.inputs;
  inputs[BlockInput::kGradOutputCopy] = {arguments.grad_output_copy.value_or(ConstMatrix{})};
  inputs[BlockInput::kX] = {x};
  if (params.norm.needs_grad_input) {
    inputs[BlockInput::kWeight] = {per_sample(norm.weight, arguments.sample_affine.weight)};
    inputs[BlockInput::kGradSum] = {arguments.grad_sum.value_or(ConstMatrix{})};
  }
}

void lower_branch(const Arguments& arguments, Params& params) {
  const BranchBackward& backward = arguments.branch;
  const Branch& branch = backward.branch;
  auto& inputs = params.inputs;
  params.dropout = lower(branch.dropout);
  const ConstMatrix scale = per_sample({}, branch.scale);
  (scale.columns == 1 ? params.sample_factors : inputs[BlockInput::kScale].matrix) = scale;
  if (branch.norm || backward.grad_scale) {
    inputs[BlockInput::kBranchRows] = {backward.rows.value_or(ConstMatrix{})};
  }
  if (!branch.norm) {
    return;
  }
  params.branch_norm = {
      .is_present = true,
      .needs_grad_input = needs_grad_term(arguments),
      .gain_offset = branch.norm->zero_centered ? 1.0F : 0.0F,
      .rstd = floats_of(backward.rstd),
      .backward = row_backward(*branch.norm, true, arguments.grad_output.columns)};
  inputs[BlockInput::kBranchWeight] = {per_sample(branch.norm->weight)};
  if (backward.grad_scale) {
    inputs[BlockInput::kBranchBias] = {per_sample(branch.norm->bias)};
  }
}

// Everything that depends on neither the grid nor the workspace.
Params lower_arguments(const Arguments& arguments) {
  const BranchBackward& branch = arguments.branch;
  Params params{.grad_input = arguments.grad_input.value_or(Matrix{}),
                .grad_input_copy = arguments.grad_input_copy.value_or(Matrix{}),
                .grad_term = branch.grad_term.value_or(Matrix{})};
  params.inputs[BlockInput::kGradOutput] = {arguments.grad_output};
  auto& sums = params.sums;
  sums[ParameterSums::kNormWeight] =
      sums_of(arguments.grad_norm_weight, arguments.grad_sample_weight);
  sums[ParameterSums::kNormBias] = sums_of(arguments.grad_norm_bias, arguments.grad_sample_bias);
  sums[ParameterSums::kScale] = sums_of({}, branch.grad_scale);
  sums[ParameterSums::kBranchWeight] = sums_of(branch.grad_norm_weight);
  sums[ParameterSums::kBranchBias] = sums_of(branch.grad_norm_bias);
  sums[ParameterSums::kBias] = sums_of(arguments.grad_bias);
  if (!arguments.skips_norm) {
    lower_norm(arguments, params);
  }
  if (needs_branch(arguments)) {
    lower_branch(arguments, params);
  }
  return params;
}

Access access_of(const Params& params) {
  const auto suits = [](const BlockInput& input) { return suits_chunks(input.matrix); };
  const bool in_chunks = std::ranges::all_of(params.inputs, suits) &&
                         allows_chunks(params.grad_output().columns, params.grad_input,
                                       params.grad_input_copy, params.grad_term);
  return in_chunks ? Access::kChunks : Access::kElements;
}

// Gives each input its slots. Single elements wait in the cache, and have none.
void place_inputs(Params& params, Access access) {
  const int columns = access == Access::kChunks ? StreamingGrid::thread_columns(access) : 0;
  for (BlockInput& input : params.inputs) {
    input.offset = params.warp_stage_bytes;
    params.warp_stage_bytes +=
        input.is_present() ? kWarpSize * columns * size_of(input.matrix.dtype) : 0;
  }
}

int stages_for(const Params& params, const StreamingConfig& config) {
  const StreamingGrid& shape = config.shape;
  std::int64_t row_bytes = 0;
  for (int index = 0; index < BlockInput::kCount; ++index) {
    const ConstMatrix& input = params.inputs[index].matrix;
    row_bytes += BlockInput::is_per_sample(index) ? 0 : input.columns * size_of(input.dtype);
  }
  const bool is_full = row_bytes * shape.row_groups / shape.segments >= kFullStageBytes;
  const bool has_room =
      2 * shape.warps() * params.warp_stage_bytes <= config.shared_bytes - kBlockStaticBytes;
  return has_room && !is_full ? 2 : 1;
}

// Fits lowered arguments, whose inputs have their slots, to the grid and the workspace. Returns the
// size of the workspace.
std::size_t fit(Params& params, std::int64_t samples, const StreamingConfig& config,
                void* workspace) {
  const StreamingGrid& shape = config.shape;
  const ConstMatrix& rows = params.grad_output();
  params.strips = RowStrips::of(shape, rows.rows, samples);
  params.stages = stages_for(params, config);
  params.shared_bytes = config.shared_bytes;

  WorkspaceAllocator parts(workspace);
  params.queues = parts.allocate_for(shape.queues());
  for (BlockNorm* norm : {&params.norm, &params.branch_norm}) {
    if (norm->needs_grad_input && shape.takes_two_passes()) {
      norm->backward.pass = RowPass::kApply;
      norm->backward.segment_sums = parts.allocate<SegmentSums>(config.segment_sums_bytes);
    }
  }
  const std::size_t slots_bytes = padded(params.strips.slots() * std::int64_t{sizeof(float)} *
                                         slot_columns(static_cast<int>(rows.columns)));
  for (ParameterSums& sums : params.sums) {
    if (sums.wanted()) {
      sums.parts =
          parts.allocate<float>(sums.kind == Kind::kSamples ? slots_bytes : config.parts_bytes);
    }
  }
  return parts.used();
}

}  // namespace

bool has_block_options(const Arguments& arguments) {
  return arguments.skips_norm || is_present(arguments.branch.branch) ||
         arguments.branch.grad_term || arguments.grad_output_copy ||
         arguments.sample_affine.weight || arguments.grad_sample_weight ||
         arguments.grad_sample_bias;
}

StreamingConfig block_config(const Arguments& arguments, const DeviceFacts& device) {
  Params params = lower_arguments(arguments);
  const Access access = access_of(params);
  place_inputs(params, access);
  const int shared_bytes = std::max(device.shared_bytes, kLeastSharedBytes);
  const int warps = (shared_bytes - kBlockStaticBytes) / std::max(params.warp_stage_bytes, 1);
  const ConstMatrix& rows = params.grad_output();
  const StreamingGrid shape = StreamingGrid::of(rows.rows, rows.columns, access, device.sm_count,
                                                {}, std::min(warps * kWarpSize, kBlockThreads));
  StreamingConfig config{.shape = shape,
                         .segment_sums_bytes = segment_sums_bytes(rows.rows, shape),
                         .parts_bytes = padded(shape.parts_bytes()),
                         .shared_bytes = shared_bytes};
  config.plan = streaming_plan(Operation::kNormalizeBackward,
                               fit(params, samples_in(arguments), config, nullptr));
  return config;
}

Params block_params(const Arguments& arguments, const StreamingConfig& config, void* workspace) {
  Params params = lower_arguments(arguments);
  place_inputs(params, config.shape.access);
  fit(params, samples_in(arguments), config, workspace);
  return params;
}

}  // namespace freenorm::detail
