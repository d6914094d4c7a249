// Lowers linear_norm's arguments for its two epilogues.
#include "host/linear_norm/fused.h"

#include "device/layout.h"
#include "gemm/epilogues/block_params.h"
#include "gemm/epilogues/post_norm_params.h"
#include "gemm/make_dropout_bits.h"
#include "host/gemm/launch.h"
#include "host/runtime/cuda_check.h"

namespace freenorm::detail {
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

ResidualStreamParams stream_of(TileShape tile, const std::optional<ConstMatrix>& residual,
                               const std::optional<Matrix>& sum,
                               const std::optional<Matrix>& sum_copy = {}) {
  const auto is_fp32 = [](const auto& view) { return view && view->dtype == DType::kFloat32; };
  const std::optional<Matrix>& first = sum ? sum : sum_copy;
  return {.residual = optional_map(residual, tile.rows),
          .sums = {optional_map(first, tile.rows), optional_map(sum_copy, tile.rows)},
          .adds_residual = residual.has_value(),
          .stores_sum = first.has_value(),
          .stores_sum_twice = sum && sum_copy,
          .is_fp32 = is_fp32(residual) || is_fp32(first)};
}

RowStatisticsParams statistics_of(const std::optional<Vector>& mean,
                                  const std::optional<Vector>& rstd, std::int64_t rows) {
  return {floats_of(mean), floats_of(rstd), mean || rstd ? static_cast<int>(rows) : 0};
}

template <template <TileShape, class> class Epilogue, class Params>
void launch(const LinearNormArguments& arguments, const LinearNormFusedConfig& config,
            const LinearNormFusedWorkspace& parts, Params& epilogue, Extra extra, Stream stream) {
  epilogue.bias = arguments.bias.value_or(ConstVector{});
  epilogue.exchange = {config.transport, static_cast<int>(arguments.weight.rows), parts.mailboxes};
  epilogue.statistics = statistics_of(arguments.mean, arguments.rstd, arguments.x.rows);
  epilogue.normalized = optional_map(arguments.normalized, kWarpRows);
  epilogue.stores_normalized = arguments.normalized.has_value();
  GemmLauncher(find_kernel<Epilogue>({arguments.x.dtype, config.tile}))
      .launch_gemm({.x = {&arguments.x, 1},
                    .weights = {&arguments.weight, 1},
                    .schedule = config.schedule,
                    .queues = parts.queues,
                    .epilogue_params = &epilogue,
                    .epilogue_steps = epilogue.epilogue_steps(config.tile),
                    .extra = extra},
                   stream);
}

}  // namespace

void launch_post_norm(const LinearNormArguments& arguments, const LinearNormFusedConfig& config,
                      const LinearNormFusedWorkspace& parts, Stream stream) {
  PostNormParams epilogue{};
  epilogue.output = tensor_map(arguments.output, kWarpRows);
  epilogue.addend = optional_map(arguments.post_residual, kWarpRows);
  epilogue.stream = stream_of(config.tile, arguments.residual, arguments.sum, arguments.sum_copy);
  epilogue.norm = lower(arguments.norm);
  epilogue.finish = finish_of(arguments);
  launch<PostNorm>(arguments, config, parts, epilogue,
                   epilogue.stream.is_active() ? Extra::kResidual : Extra::kNothing, stream);
}

void launch_block(const LinearNormArguments& arguments, const LinearNormFusedConfig& config,
                  const LinearNormFusedWorkspace& parts, Stream stream) {
  const std::int64_t rows = arguments.x.rows;
  const TileShape tile = config.tile;
  const NormOutputs outputs = norm_outputs(arguments);
  BlockParams epilogue{};
  epilogue.output = optional_map(outputs.narrow, kWarpRows);
  epilogue.streams[BlockParams::kBranchRows] = stream_of(tile, {}, arguments.branch_saves.rows);
  epilogue.streams[BlockParams::kSum] =
      stream_of(tile, arguments.residual, arguments.skips_norm ? arguments.output : arguments.sum,
                arguments.sum_copy);
  epilogue.streams[BlockParams::kFp32Output] =
      stream_of(tile, arguments.post_residual, outputs.fp32);
  epilogue.branch = lower(arguments.branch, rows);
  epilogue.affine = lower(arguments.norm, arguments.sample_affine, rows);
  epilogue.samples = sample_rows(arguments);
  epilogue.branch_statistics = statistics_of({}, arguments.branch_saves.rstd, rows);
  epilogue.eps = arguments.norm.eps;
  epilogue.has_norm = !arguments.skips_norm;
  epilogue.subtracts_mean = arguments.norm.kind == NormKind::kLayer;
  epilogue.stores_output = outputs.narrow.has_value();
  if (epilogue.branch.dropout.is_present()) {
    epilogue.dropout_bits = parts.dropout_bits;
    check(launch_dropout_bits(epilogue.branch.dropout, parts.dropout_bits, stream),
          "launching dropout's mask");
  }
  launch<Block>(arguments, config, parts, epilogue, Extra::kResidual, stream);
}

}  // namespace freenorm::detail
