// The kernels of each of norm_linear's paths, and their parameters.
#include "host/gemm/launch.h"

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include "decode/decode_params.h"
#include "device/layout.h"
#include "gemm/epilogues/pre_norm_params.h"
#include "gemm/epilogues/residual_params.h"
#include "host/heads/projection.h"
#include "host/norm_linear/operation.h"
#include "host/runtime/cublaslt.h"
#include "host/runtime/cuda_check.h"
#include "host/runtime/row_batches.h"
#include "streaming/fold/fold.h"
#include "streaming/streaming_norm.h"
#include "streaming/unfused_epilogue.h"

namespace freenorm::detail {
namespace {

Linear row_batch_of(Linear linear, RowBatch batch) {
  linear.output = batch.of(linear.output);
  if (linear.preactivation) {
    linear.preactivation = batch.of(linear.preactivation);
  }
  return linear;
}

// One valid call that has something to compute.
class NormLinearCall {
 public:
  NormLinearCall(const NormLinearArguments& arguments, const NormLinearProblem& problem,
                 Workspace workspace, const Site& site)
      : arguments_(arguments),
        x_(arguments.x),
        norm_(lower(arguments.norm)),
        activation_(arguments.activation),
        is_gated_(arguments.is_gated),
        residual_(arguments.residual),
        problem_(problem),
        workspace_(workspace.data),
        site_(site) {
    linears_.reserve(problem.widths.size());
    std::ranges::copy_if(arguments.linears, std::back_inserter(linears_),
                         [](const Linear& linear) { return linear.weight.rows > 0; });
  }

  void run(const GemmConfig& config) {
    const LazyWorkspace parts = lay_out(problem_, config, workspace_);
    if (problem_.needs_fold) {
      fold_linears(parts);
    }
    run_pre_norm({config, parts.queues, x_, {0, x_.rows}}, Normalizes::kYes);
  }

  void run(const DecodeShape& shape) const {
    const Launcher launcher(find_decode_kernel(dtype(), shape.columns), DecodeShape::kThreads,
                            shape.shared_bytes());
    DecodeParams params{};
    params.shape = shape;
    params.is_gated = is_gated_;
    const int box_lines = problem_.weights_transposed ? kBlockK : params.linear_columns();
    for (std::size_t i = 0; i < linears_.size(); ++i) {
      const Linear& linear = linears_[i];
      params.weights[i] = tensor_map(as_stored(linear.weight), box_lines, Promotion::kOneLine);
      params.outputs[i] = linear.output;
      params.preactivations[i] = linear.preactivation.value_or(Matrix{});
      params.terms[i] = terms_of(linear);
    }
    params.linears = problem_.gemm_columns(shape.columns);
    params.x = tensor_map(x_, shape.x_box_rows());
    params.norm = norm_;
    params.k = static_cast<int>(x_.columns);
    params.splits_norm = problem_.splits_norm;
    params.activation = activation_;
    params.weight_transposed = problem_.weights_transposed;
    params.residual = residual_.value_or(ConstMatrix{});
    std::array<void*, 1> arguments{&params};
    launcher.launch(params.linears.column_tiles() * shape.splits, shape.splits, arguments.data(),
                    site_.stream);
    if (const auto heads = heads_of({0, x_.rows})) {
      heads->transform_outputs();
    }
  }

  void run(const NormThenGemmConfig& config) {
    if (!config.gemm) {
      for (const Linear& linear : linears_) {
        require_suits_cublas("weight", as_stored(linear.weight));
      }
    }
    const NormThenGemmWorkspace parts = lay_out(config, workspace_);
    for_each_row_batch(x_.rows, config.row_batch_size, [&](RowBatch batch) {
      const ConstMatrix normalized = normalize(batch, parts);
      const auto heads = heads_of(batch);
      if (!config.gemm) {
        heads ? run_heads_apart(*heads, batch, normalized, parts)
              : run_linears_apart(batch, normalized, parts);
        return;
      }
      const Gemm gemm{*config.gemm, parts.queues, normalized, batch};
      if (heads) {
        TransformHeadsParams epilogue = heads->prepare_epilogue(parts.angles);
        launch_gemm<TransformHeads>(gemm, &epilogue, epilogue.epilogue_steps(gemm.config.tile),
                                    Extra::kNothing);
      } else if (config.gemm->tile.is_ping_pong) {
        run_activate(gemm);
      } else if (residual_) {
        run_residual(gemm);
      } else {
        run_pre_norm(gemm, Normalizes::kNo);
      }
    });
  }

 private:
  enum class Normalizes : bool { kNo, kYes };

  // One launch of our GEMM.
  struct Gemm {
    const GemmConfig& config;
    void* queues;
    ConstMatrix x;  // Stands for the rows of `batch`.
    RowBatch batch;
  };

  [[nodiscard]] DType dtype() const { return problem_.dtype; }

  [[nodiscard]] std::optional<HeadProjection> heads_of(RowBatch batch) const {
    if (!arguments_.heads || !problem_.heads) {
      return std::nullopt;
    }
    return HeadProjection(*arguments_.heads, arguments_.head_saves, *problem_.heads, linears_,
                          batch, site_.stream);
  }

  [[nodiscard]] ColumnTerms terms_of(const Linear& linear) const {
    if (!linear.terms) {
      return {.offset = linear.bias.value_or(ConstVector{})};
    }
    const auto row = [&terms = *linear.terms](TermRow index, bool has_effect) {
      return has_effect ? ConstVector{rows_of(terms, index, 1).data, terms.dtype, terms.columns}
                        : ConstVector{};
    };
    return {row(kSumRow, norm_.subtracts_mean), row(kScaleRow, dtype() == DType::kFloat16),
            row(kOffsetRow, !problem_.needs_fold || linear.bias || norm_.bias.size > 0)};
  }

  [[nodiscard]] ConstMatrix normalize(RowBatch batch, const NormThenGemmWorkspace& parts) const {
    const ConstMatrix row_batch = batch.of(x_);
    if (problem_.skips_norm || row_batch.columns == 0) {
      return row_batch;
    }
    const Matrix normalized =
        with_aligned_rows(parts.normalized, dtype(), row_batch.rows, row_batch.columns);
    StreamingNormParams pass{
        .x = row_batch, .norm = norm_, .output = normalized, .rest = parts.rest};
    if (is_present(arguments_.sample_affine)) {
      pass.sample_affine = lower(arguments_.norm, arguments_.sample_affine, x_.rows);
      pass.first_row = batch.first;
    }
    check(launch_streaming_norm(pass, site_.stream), "launching the streaming norm");
    return normalized;
  }

  // cuBLASLt cannot gate. So a gate becomes two plain linears, and then a pass over their products.
  void run_linears_apart(RowBatch batch, const ConstMatrix& normalized,
                         const NormThenGemmWorkspace& parts) const {
    std::vector<Linear> linears = linears_;
    for (Linear& linear : linears) {
      linear = row_batch_of(linear, batch);
    }
    const auto residual = residual_ ? std::optional(batch.of(residual_)) : std::nullopt;
    const auto run_linears = [&](Activation activation) {
      for (const Linear& linear : linears) {
        run_cublas(normalized, linear, activation, residual, parts);
      }
    };
    if (!is_gated_) {
      run_linears(activation_);
      return;
    }
    Linear& gate = linears[0];
    Linear& up = linears[1];
    const Matrix output = gate.output;
    gate.output = std::exchange(gate.preactivation, {}).value_or(output);
    up.output = std::exchange(up.preactivation, {})
                    .value_or(with_aligned_rows(parts.factor, dtype(), batch.rows, output.columns));
    run_linears(Activation::kNone);
    const UnfusedEpilogueParams pass{
        .product = gate.output, .activation = activation_, .output = output, .factor = up.output};
    check(launch_unfused_epilogue(pass, site_.stream), "launching the gate");
  }

  void run_heads_apart(const HeadProjection& heads, RowBatch batch, const ConstMatrix& normalized,
                       const NormThenGemmWorkspace& parts) const {
    const bool is_fp32 = problem_.has_fp32_product(true);
    for (std::size_t i = 0; i < linears_.size(); ++i) {
      const Linear linear = row_batch_of(linears_[i], batch);
      if (is_fp32 && heads.has_heads(i)) {
        heads.finish(i, fp32_product(normalized, linear, parts));
      } else {
        run_cublas(normalized, linear, Activation::kNone, {}, parts);
      }
    }
    if (!is_fp32) {
      heads.transform_outputs();
    }
  }

  // Replaces the linears by folded ones in the workspace.
  void fold_linears(const LazyWorkspace& parts) {
    std::array<FoldTask, kMaxLinears> tasks;
    for (std::size_t i = 0; i < linears_.size(); ++i) {
      Linear& linear = linears_[i];
      const ConstMatrix stored = as_stored(linear.weight);
      const Matrix packed{parts.weights.at(i), dtype(), stored.rows, stored.columns};
      FoldTask& task = tasks.at(i);
      task = {.weight = linear.weight,
              .bias = linear.bias.value_or(ConstVector{}),
              .folded = is_row_major(linear.weight) ? packed : packed.transposed(),
              .terms = {parts.terms.at(i), DType::kFloat32, kFoldedTerms, linear.weight.rows}};
      linear.weight = task.folded;
      if (!problem_.only_scales) {
        // If the norm only scales, the terms say no more than the bias does.
        linear.terms = task.terms;
      }
    }
    check(launch_fold({tasks.data(), linears_.size()}, norm_, site_.stream), "launching the fold");
  }

  [[nodiscard]] ProjectionParams projection_of(RowBatch batch) const {
    ProjectionParams projection{};
    for (std::size_t i = 0; i < linears_.size(); ++i) {
      const Linear linear = row_batch_of(linears_[i], batch);
      if (i == 0 || !is_gated_) {
        projection.outputs[i] = tensor_map(linear.output, kWarpRows);
      }
      projection.activation.preactivations[i] = optional_map(linear.preactivation, kWarpRows);
      projection.terms[i] = terms_of(linear);
      projection.has_scales |= projection.terms[i].scale.size > 0;
      projection.has_offsets |= projection.terms[i].offset.size > 0;
    }
    projection.activation.is_active = activation_ != Activation::kNone || is_gated_ ? 1 : 0;
    projection.activation.stores_preactivations = problem_.saves_preactivations;
    projection.activation.function = activation_;
    projection.activation.is_gated = is_gated_;
    return projection;
  }

  [[nodiscard]] std::array<ConstMatrix, kMaxLinears> weights() const {
    std::array<ConstMatrix, kMaxLinears> weights;
    std::ranges::transform(linears_, weights.begin(), &Linear::weight);
    return weights;
  }

  template <template <TileShape, class> class Epilogue>
  void launch_gemm(const Gemm& gemm, void* epilogue, int epilogue_steps, Extra extra) const {
    const auto all_weights = weights();
    GemmLauncher(find_kernel<Epilogue>({dtype(), gemm.config.tile}))
        .launch_gemm({.x = {&gemm.x, 1},
                      .weights = {all_weights.data(), linears_.size()},
                      .schedule = gemm.config.schedule,
                      .queues = gemm.queues,
                      .epilogue_params = epilogue,
                      .epilogue_steps = epilogue_steps,
                      .extra = extra,
                      .follows_fold = extra == Extra::kMeasuring && problem_.needs_fold,
                      .pairs_linears = is_gated_},
                     site_.stream);
  }

  void run_pre_norm(const Gemm& gemm, Normalizes normalizes) const {
    const bool measures = normalizes == Normalizes::kYes;
    PreNormParams epilogue{};
    static_cast<ProjectionParams&>(epilogue) = projection_of(gemm.batch);
    epilogue.k = static_cast<int>(gemm.x.columns);
    epilogue.eps = norm_.eps;
    epilogue.normalizes = measures;
    epilogue.subtracts_mean = measures && norm_.subtracts_mean;
    epilogue.cancellation_limit = cancellation_limit(gemm.x.columns, dtype());
    epilogue.x = gemm.x;
    std::ranges::copy(weights(), std::begin(epilogue.weights));
    launch_gemm<PreNorm>(gemm, &epilogue, epilogue.activation.epilogue_steps(gemm.config.tile),
                         measures ? Extra::kMeasuring : Extra::kNothing);
  }

  void run_activate(const Gemm& gemm) const {
    ProjectionParams epilogue = projection_of(gemm.batch);
    launch_gemm<Activate>(gemm, &epilogue, 0, Extra::kNothing);
  }

  void run_residual(const Gemm& gemm) const {
    const TileShape tile = gemm.config.tile;
    const ConstMatrix residual = gemm.batch.of(residual_);
    ResidualParams epilogue{};
    epilogue.output = tensor_map(gemm.batch.of(linears_.front().output), kWarpRows);
    epilogue.stream.residual = tensor_map(residual, tile.rows);
    epilogue.stream.adds_residual = true;
    epilogue.stream.is_fp32 = residual.dtype == DType::kFloat32;
    epilogue.terms = terms_of(linears_.front());
    launch_gemm<Residual>(gemm, &epilogue, ResidualParams::epilogue_steps(tile), Extra::kResidual);
  }

  [[nodiscard]] ConstMatrix fp32_product(const ConstMatrix& normalized, const Linear& linear,
                                         const NormThenGemmWorkspace& parts) const {
    const Matrix product = with_aligned_rows(parts.product, DType::kFloat32, linear.output.rows,
                                             linear.output.columns);
    multiply(normalized, linear.weight, {}, product, parts.scratch, site_);
    return product;
  }

  void run_cublas(const ConstMatrix& normalized, const Linear& linear, Activation activation,
                  const std::optional<ConstMatrix>& residual,
                  const NormThenGemmWorkspace& parts) const {
    const Matrix& output = linear.output;
    const Matrix rounded = linear.preactivation.value_or(output);
    UnfusedEpilogueParams pass{.product = rounded, .activation = activation, .output = output};
    if (problem_.second_pass == SecondPass::kFromFp32) {
      pass.product = fp32_product(normalized, linear, parts);
      pass.terms = terms_of(linear);
      pass.rest = parts.rest;
      pass.preactivation = linear.preactivation.value_or(Matrix{});
      pass.residual = residual.value_or(ConstMatrix{});
    } else {
      multiply(normalized, linear.weight, linear.bias, rounded, parts.scratch, site_, residual);
    }
    if (problem_.second_pass != SecondPass::kNone) {
      check(launch_unfused_epilogue(pass, site_.stream), "launching the bias and the activation");
    }
  }

  const NormLinearArguments& arguments_;
  ConstMatrix x_;
  NormParams norm_;
  std::vector<Linear> linears_;  // Only the linears that have outputs.
  Activation activation_;
  bool is_gated_;
  std::optional<ConstMatrix> residual_;
  const NormLinearProblem& problem_;
  void* workspace_;
  Site site_;
};

}  // namespace

void launch(const NormLinearArguments& arguments, const PreparedNormLinear& prepared,
            Workspace workspace, const Site& site) {
  if (!prepared.problem.empty()) {
    NormLinearCall call(arguments, prepared.problem, workspace, site);
    std::visit([&](const auto& config) { call.run(config); }, prepared.config);
  }
}

}  // namespace freenorm::detail
