// norm_linear and fold: validate, plan, launch.
#include "freenorm/norm_linear.h"

#include <algorithm>
#include <array>
#include <deque>
#include <vector>

#include "decode/decode_params.h"
#include "device/layout.h"
#include "gemm/epilogues/pre_norm_params.h"
#include "gemm/unfused_epilogue.h"
#include "host/cublaslt.h"
#include "host/cuda_check.h"
#include "host/gemm_launch.h"
#include "host/norm_linear_planner.h"
#include "host/validate.h"
#include "host/workspace.h"
#include "norm/fold.h"
#include "norm/streaming_norm.h"

namespace freenorm {
namespace detail {
namespace {

// Costing every band takes tens of microseconds, and a call is planned once for its workspace and
// once to run. So each thread remembers its latest choices.
NormLinearChoice choice_for(const NormLinearProblem& problem, const PlanRequest& request) {
  struct Entry {
    NormLinearProblem problem;
    DeviceFacts device;
    PlanRequest request;
    NormLinearChoice choice;
  };
  constexpr std::size_t kRemembered = 16;
  thread_local std::deque<Entry> latest;
  const DeviceFacts device = current_device_facts();
  for (const Entry& entry : latest) {
    if (entry.problem == problem && entry.device == device && entry.request == request) {
      return entry.choice;
    }
  }
  latest.push_front({problem, device, request, choose(problem, device, request)});
  if (latest.size() > kRemembered) {
    latest.pop_back();
  }
  return latest.front().choice;
}

Linear slab_of(Linear linear, std::int64_t first_row, std::int64_t rows) {
  linear.output = rows_of(linear.output, first_row, rows);
  if (linear.preactivation) {
    linear.preactivation = rows_of(*linear.preactivation, first_row, rows);
  }
  return linear;
}

// One valid call that has something to compute.
class NormLinearCall {
 public:
  NormLinearCall(const NormLinearArguments& arguments, const NormLinearProblem& problem,
                 Workspace workspace, Stream stream)
      : x_(arguments.x),
        norm_(lower(arguments.norm)),
        activation_(arguments.activation),
        problem_(problem),
        workspace_(workspace),
        stream_(stream) {
    std::ranges::copy_if(arguments.linears, std::back_inserter(linears_),
                         [](const Linear& linear) { return linear.weight.rows > 0; });
  }

  void run(const GemmConfig& config) {
    if (problem_.needs_fold) {
      fold_linears();
    }
    run_gemm(config, x_, 0, Normalizes::kYes);
  }

  void run(const DecodeShape& shape) const {
    const Launcher launcher(decode_kernel_for(dtype(), shape.columns), DecodeShape::kThreads,
                            shape.shared_bytes());
    DecodeParams params{};
    for (std::size_t i = 0; i < linears_.size(); ++i) {
      params.weights[i] =
          tensor_map(as_stored(linears_[i].weight),
                     problem_.weights_transposed ? kBoxEdge : shape.columns, Promotion::kOneLine);
      params.outputs[i] = linears_[i].output;
      params.preactivations[i] = linears_[i].preactivation.value_or(Matrix{});
      params.terms[i] = terms_of(linears_[i]);
    }
    params.linears = LinearTable(problem_.widths, shape.columns);
    params.x = tensor_map(x_, shape.x_box_rows());
    params.norm = norm_;
    params.shape = shape;
    params.depth = static_cast<int>(x_.columns);
    params.measures_first = !problem_.only_scales;
    params.activation = activation_;
    params.weight_transposed = problem_.weights_transposed;
    std::array<void*, 1> arguments{&params};
    launcher.launch(params.linears.column_tiles() * shape.splits, shape.splits,
                    Residency::kPerCluster, arguments.data(), stream_);
  }

  void run(const TwoStepConfig& config) {
    if (!config.gemm) {
      for (const Linear& linear : linears_) {
        require_suits_cublas("weight", as_stored(linear.weight));
      }
    }
    void* normalized_data = workspace_.take(config.normalized_bytes);
    void* product = workspace_.take(config.product_bytes);
    const Workspace scratch{workspace_.take(config.scratch_bytes), config.scratch_bytes};
    for (std::int64_t first = 0; first < x_.rows; first += config.slab_rows) {
      const std::int64_t rows = std::min(config.slab_rows, x_.rows - first);
      const ConstMatrix normalized = normalize(rows_of(x_, first, rows), normalized_data);
      if (config.gemm) {
        run_gemm(*config.gemm, normalized, first, Normalizes::kNo);
        continue;
      }
      for (const Linear& linear : linears_) {
        run_cublas(normalized, slab_of(linear, first, rows), product, scratch);
      }
    }
  }

 private:
  enum class Normalizes : bool { kNo, kYes };

  [[nodiscard]] DType dtype() const { return linears_.front().weight.dtype; }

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

  [[nodiscard]] ConstMatrix normalize(const ConstMatrix& slab, void* data) const {
    if (problem_.skips_norm || slab.columns == 0) {
      return slab;
    }
    const Matrix normalized = with_aligned_rows(data, dtype(), slab.rows, slab.columns);
    check(launch_streaming_norm({.x = slab, .norm = norm_, .output = normalized}, stream_),
          "launching the streaming norm");
    return normalized;
  }

  // Replaces the linears by folded ones in the workspace.
  void fold_linears() {
    std::vector<FoldJob> jobs;
    for (Linear& linear : linears_) {
      const ConstMatrix stored = as_stored(linear.weight);
      const std::int64_t n = linear.weight.rows;
      const Matrix packed{workspace_.take(folded_weight_bytes(n, x_.columns)), dtype(), stored.rows,
                          stored.columns};
      const FoldJob& job = jobs.emplace_back(
          FoldJob{linear.weight,
                  linear.bias.value_or(ConstVector{}),
                  is_row_major(linear.weight) ? packed : packed.transposed(),
                  {workspace_.take(folded_terms_bytes(n)), DType::kFloat32, kFoldedTerms, n}});
      linear.weight = job.folded;
      if (!problem_.only_scales) {  // Otherwise the terms say no more than the bias does.
        linear.terms = job.terms;
      }
    }
    check(launch_fold(jobs, norm_, stream_), "launching the fold");
  }

  // `x` stands for the rows from `first_row` on.
  void run_gemm(const GemmConfig& config, const ConstMatrix& x, std::int64_t first_row,
                Normalizes normalizes) const {
    const GemmLauncher launcher(dtype() == DType::kBFloat16 ? pre_norm_kernel_bf16(config.tile)
                                                            : pre_norm_kernel_fp16(config.tile));
    PreNormParams epilogue{};
    std::vector<ConstMatrix> weights;
    for (std::size_t i = 0; i < linears_.size(); ++i) {
      const Linear linear = slab_of(linears_[i], first_row, x.rows);
      weights.push_back(linear.weight);
      epilogue.outputs[i] = tensor_map(linear.output, kWarpRows);
      epilogue.preactivations[i] = optional_map(linear.preactivation, kWarpRows);
      epilogue.terms[i] = terms_of(linear);
      epilogue.has_scales |= epilogue.terms[i].scale.size > 0;
      epilogue.has_offsets |= epilogue.terms[i].offset.size > 0;
    }
    epilogue.depth = static_cast<int>(x.columns);
    epilogue.eps = norm_.eps;
    epilogue.activation = activation_;
    epilogue.activates = activation_ != Activation::kNone ? 1 : 0;
    epilogue.stores_preactivations = linears_.front().preactivation.has_value();
    epilogue.normalizes = normalizes == Normalizes::kYes;
    epilogue.subtracts_mean = epilogue.normalizes && norm_.subtracts_mean;
    launcher.launch_gemm({.x = {&x, 1},
                          .weights = weights,
                          .schedule = config.schedule,
                          .epilogue_params = &epilogue,
                          .steps = PreNormParams::steps(config.tile),
                          .extra = epilogue.normalizes ? Extra::kMeasuring : Extra::kNothing,
                          .follows_fold = epilogue.normalizes && problem_.needs_fold},
                         stream_);
  }

  void run_cublas(const ConstMatrix& normalized, const Linear& linear, void* product_data,
                  Workspace scratch) const {
    const Matrix& output = linear.output;
    const Matrix rounded = linear.preactivation.value_or(output);
    UnfusedEpilogueParams rest{rounded, {}, {}, activation_, output};
    if (problem_.second_pass == SecondPass::kFromFp32) {
      const Matrix product =
          with_aligned_rows(product_data, DType::kFloat32, output.rows, output.columns);
      multiply(normalized, linear.weight, {}, product, scratch, stream_);
      const ColumnTerms terms = terms_of(linear);
      rest = {product,     terms.scale, terms.offset,
              activation_, output,      linear.preactivation.value_or(Matrix{})};
    } else {
      multiply(normalized, linear.weight, linear.bias, rounded, scratch, stream_);
    }
    if (problem_.second_pass != SecondPass::kNone) {
      check(launch_unfused_epilogue(rest, stream_), "launching the bias and the activation");
    }
  }

  ConstMatrix x_;
  NormParams norm_;
  std::vector<Linear> linears_;  // Those that have outputs.
  Activation activation_;
  const NormLinearProblem& problem_;
  Carver workspace_;
  Stream stream_;
};

}  // namespace
}  // namespace detail

Status plan_norm_linear(const NormLinearArguments& arguments, Plan& plan) {
  using namespace detail;
  return status_of([&] {
    validate(arguments, Purpose::kPlan);
    plan = choice_for(problem_of(arguments), arguments.request).plan;
  });
}

Status norm_linear(const NormLinearArguments& arguments, Workspace workspace, Stream stream) {
  using namespace detail;
  return status_of([&] {
    validate(arguments, Purpose::kRun);
    const NormLinearProblem problem = problem_of(arguments);
    if (problem.empty()) {
      return;
    }
    const NormLinearChoice choice = choice_for(problem, arguments.request);
    validate(workspace, choice.plan.workspace_bytes);
    NormLinearCall call(arguments, problem, workspace, stream);
    std::visit([&](const auto& config) { call.run(config); }, choice.config);
  });
}

Status fold(const FoldArguments& arguments, Stream stream) {
  using namespace detail;
  return status_of([&] {
    validate(arguments);
    if (arguments.weight.rows == 0) {
      return;
    }
    if (const char* obstacle = current_device_facts().is_hopper()
                                   ? obstacle_to_folding(arguments)
                                   : "the fused kernels need a Hopper GPU") {
      fail(StatusCode::kUnsupported, "there is no use in folding, as ", obstacle);
    }
    const std::array jobs{FoldJob{arguments.weight, arguments.bias.value_or(ConstVector{}),
                                  arguments.folded_weight, arguments.terms}};
    check(launch_fold(jobs, lower(arguments.norm), stream), "launching the fold");
  });
}

}  // namespace freenorm
