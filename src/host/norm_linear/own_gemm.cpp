// Lowers norm_linear's arguments for each epilogue of our GEMM.
#include <algorithm>
#include <array>

#include "gemm/epilogues/pre_norm_params.h"
#include "gemm/epilogues/residual_params.h"
#include "host/gemm/launch.h"
#include "host/norm_linear/call.h"

namespace freenorm::detail {
namespace {

enum class Normalizes : bool { kNo, kYes };

ProjectionParams projection_of(const NormLinearCall& call, RowBatch batch) {
  ProjectionParams projection{};
  for (std::size_t i = 0; i < call.linears.size(); ++i) {
    const Linear linear = row_batch_of(call.linears[i], batch);
    if (i == 0 || !call.arguments.is_gated) {
      projection.outputs[i] = tensor_map(linear.output, kWarpRows);
    }
    projection.activation.preactivations[i] = optional_map(linear.preactivation, kWarpRows);
    projection.terms[i] = call.terms_of(linear);
    projection.has_scales |= projection.terms[i].scale.size > 0;
    projection.has_offsets |= projection.terms[i].offset.size > 0;
  }
  projection.activation.is_active =
      call.arguments.activation != Activation::kNone || call.arguments.is_gated ? 1 : 0;
  projection.activation.stores_preactivations = call.problem.saves_preactivations;
  projection.activation.function = call.arguments.activation;
  projection.activation.is_gated = call.arguments.is_gated;
  return projection;
}

std::array<ConstMatrix, kMaxLinears> weights_of(const NormLinearCall& call) {
  std::array<ConstMatrix, kMaxLinears> weights;
  std::ranges::transform(call.linears, weights.begin(), &Linear::weight);
  return weights;
}

template <template <TileShape, class> class Epilogue>
void launch_gemm(const NormLinearCall& call, const OwnGemm& gemm, void* epilogue,
                 int epilogue_steps, Extra extra) {
  const auto all_weights = weights_of(call);
  GemmLauncher(find_kernel<Epilogue>({call.problem.dtype, gemm.config.tile}))
      .launch_gemm({.x = {&gemm.x, 1},
                    .weights = {all_weights.data(), call.linears.size()},
                    .schedule = gemm.config.schedule,
                    .queues = gemm.queues,
                    .epilogue_params = epilogue,
                    .epilogue_steps = epilogue_steps,
                    .extra = extra,
                    .follows_fold = extra == Extra::kMeasuring && call.problem.needs_fold,
                    .pairs_linears = call.arguments.is_gated},
                   call.site.stream);
}

void run_pre_norm(const NormLinearCall& call, const OwnGemm& gemm, Normalizes normalizes) {
  const bool measures = normalizes == Normalizes::kYes;
  PreNormParams epilogue{};
  static_cast<ProjectionParams&>(epilogue) = projection_of(call, gemm.batch);
  epilogue.k = static_cast<int>(gemm.x.columns);
  epilogue.eps = call.norm.eps;
  epilogue.normalizes = measures;
  epilogue.subtracts_mean = measures && call.norm.subtracts_mean;
  epilogue.cancellation_limit = cancellation_limit(gemm.x.columns, call.problem.dtype);
  epilogue.x = gemm.x;
  std::ranges::copy(weights_of(call), std::begin(epilogue.weights));
  launch_gemm<PreNorm>(call, gemm, &epilogue, epilogue.activation.epilogue_steps(gemm.config.tile),
                       measures ? Extra::kMeasuring : Extra::kNothing);
}

void run_activate(const NormLinearCall& call, const OwnGemm& gemm) {
  ProjectionParams epilogue = projection_of(call, gemm.batch);
  launch_gemm<Activate>(call, gemm, &epilogue, 0, Extra::kNothing);
}

void run_residual(const NormLinearCall& call, const OwnGemm& gemm) {
  const TileShape tile = gemm.config.tile;
  const ConstMatrix residual = gemm.batch.of(call.arguments.residual);
  ResidualParams epilogue{};
  epilogue.output = tensor_map(gemm.batch.of(call.linears.front().output), kWarpRows);
  epilogue.stream.residual = tensor_map(residual, tile.rows);
  epilogue.stream.adds_residual = true;
  epilogue.stream.is_fp32 = residual.dtype == DType::kFloat32;
  epilogue.terms = call.terms_of(call.linears.front());
  launch_gemm<Residual>(call, gemm, &epilogue, ResidualParams::epilogue_steps(tile),
                        Extra::kResidual);
}

}  // namespace

void run_lazily(const NormLinearCall& call, const OwnGemm& gemm) {
  run_pre_norm(call, gemm, Normalizes::kYes);
}

void run_normalized(const NormLinearCall& call, const OwnGemm& gemm,
                    const NormThenGemmWorkspace& parts) {
  const TileShape tile = gemm.config.tile;
  if (const auto heads = call.heads_of(gemm.batch)) {
    TransformHeadsParams epilogue = heads->prepare_epilogue(parts.angles);
    launch_gemm<TransformHeads>(call, gemm, &epilogue, epilogue.epilogue_steps(tile),
                                Extra::kNothing);
  } else if (tile.is_ping_pong) {
    run_activate(call, gemm);
  } else if (call.arguments.residual) {
    run_residual(call, gemm);
  } else {
    run_pre_norm(call, gemm, Normalizes::kNo);
  }
}

}  // namespace freenorm::detail
