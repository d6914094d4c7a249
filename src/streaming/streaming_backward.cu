// The kernel is a persistent row loop, in which a row group keeps a row in registers between
// finding its sums and writing it. A row that not even a cluster can hold takes two passes: one
// finds the sums of each segment, and one applies them.
#include <array>

#include "device/built_dtypes.h"
#include "device/kernel_limits.h"
#include "streaming/row_backward.cuh"
#include "streaming/row_prefetcher.cuh"
#include "streaming/split_row_group.cuh"
#include "streaming/streaming_backward.h"

namespace freenorm::detail {
namespace {

constexpr std::array kAccesses{Access::kElements,      Access::kChunks, Access::kBFloat16Chunks,
                               Access::kFloat16Chunks, Access::kRagged, Access::kBFloat16Ragged,
                               Access::kFloat16Ragged};

constexpr int kGradOutputOffset = StatisticsPrefetcher::kStageBytes;

// Whether the kernel fits with one stage of three fp32 operands.
constexpr bool fits(Access access, int shared_bytes) {
  return kGradOutputOffset + 3 * prefetch_stage_bytes(access, DType::kFloat32) +
             RowGroup::kSharedBytes + PartScheduler::kSharedBytes <=
         shared_bytes;
}
static_assert(fits(Access::kChunks, 99 * 1024));  // Every GPU from Ampere on has this much.
static_assert(fits(Access::kRagged, kRaggedSharedBytes));

// What the kernel would otherwise work out for every row.
struct Lowered {
  RowQueues queues;
  RowBackwardParams norm;
  int stages;
  int stage_bytes;  // A stage holds one row of each operand.
  int x_offset;     // x_offset and grad_sum_offset count bytes within a stage.
  int grad_sum_offset;
  bool needs_grad_input;
  bool requests_early;  // Refills a stage before the row's arithmetic, and not after it.
};

template <Access kAccess, class AnyRowGroup>
class BackwardRowLoop {
  using Segment = typename RowLoop<kAccess>::Segment;

 public:
  FREENORM_DEVICE BackwardRowLoop(const StreamingBackwardParams& params, const Lowered& lowered,
                                  std::byte* shared, AnyRowGroup& row_group, int part)
      : params_(params),
        lowered_(lowered),
        shared_(shared),
        row_loop_(lowered.queues, part, params.x, params.sequences),
        row_group_(row_group) {}

  FREENORM_DEVICE void run() {
    for (int stage = 0; stage < lowered_.stages; ++stage) {
      const int row = row_loop_.first_row() + stage * row_loop_.row_increment();
      begin_stage(row);
      finish_stage(row);
    }
    gain_ = row_loop_.columns_of(params_.norm.weight, params_.norm.gain_offset);
    row_loop_.for_each_row([&](int row) { process_row(row); });
    cp_async_wait<0>();  // Frees the stages, so that they can serve as scratch.
    if (lowered_.norm.pass != RowPass::kMeasure) {
      row_loop_.leave_part(params_.grad_norm_weight, grad_norm_weight_, shared_);
      row_loop_.leave_part(params_.grad_norm_bias, grad_norm_bias_, shared_);
      if constexpr (sums_grad_bias(kAccess)) {
        row_loop_.leave_part(params_.grad_bias, grad_bias_, shared_);
      }
    }
  }

 private:
  FREENORM_DEVICE void process_row(int row) {
    const int ahead = row + lowered_.stages * row_loop_.row_increment();
    Segment gradient = row_loop_.at(row);
    Segment normalized = gradient;
    lowered_.stages == 2 ? cp_async_wait<1>() : cp_async_wait<0>();
    const RowStatistics own = statistics().read();
    grad_output().read(gradient, Replace{});
    x().read(normalized, Replace{});
    if (lowered_.requests_early) {
      begin_stage(ahead);
    }

    if (!params_.is_normalized) {
      normalized.zip([&](float& value) { value = (value - own.mean) * own.rstd; });
    }
    if (params_.grad_norm_weight.wanted()) {
      grad_norm_weight_.zip([](float& sum, float g, float n) { sum = fmaf(g, n, sum); }, gradient,
                            normalized);
    }
    if (params_.grad_norm_bias.wanted()) {
      grad_norm_bias_.zip([](float& sum, float g) { sum += g; }, gradient);
    }
    if (lowered_.needs_grad_input) {
      gradient.zip([](float& g, float gain) { g *= gain; }, gain_);
      RowBackward<kAccess>(lowered_.norm, row, row_loop_.has(row))
          .find_formula(row_group_, gradient, normalized, own.rstd,
                        [&](InputGradient apply) { finish(gradient, normalized, apply); });
    }
    if (!lowered_.requests_early) {
      begin_stage(ahead);
    }
    finish_stage(ahead);
  }

  FREENORM_DEVICE void finish(Segment& gradient, const Segment& normalized, InputGradient apply) {
    gradient.zip([&](float& g, float n) { g = apply(g, n); }, normalized);
    if (has_grad_sum()) {
      grad_sum().read(gradient, Add{});
    }
    gradient.write(params_.grad_input);
    gradient.write(params_.grad_input_copy);
    if (sums_grad_bias(kAccess) && params_.grad_bias.wanted()) {
      grad_bias_.zip([](float& sum, float g) { sum += g; }, gradient);
    }
  }

  // statistics(), grad_output(), x() and grad_sum() return the prefetchers of the current stage.
  [[nodiscard]] FREENORM_DEVICE StatisticsPrefetcher statistics() const {
    return {params_.mean, params_.rstd, shared_ + stage_offset_};
  }
  [[nodiscard]] FREENORM_DEVICE RowPrefetcher<kAccess> grad_output() const {
    return {params_.grad_output, shared_ + stage_offset_ + kGradOutputOffset};
  }
  [[nodiscard]] FREENORM_DEVICE RowPrefetcher<kAccess> x() const {
    return {params_.x, shared_ + stage_offset_ + lowered_.x_offset};
  }
  [[nodiscard]] FREENORM_DEVICE RowPrefetcher<kAccess> grad_sum() const {
    return {params_.grad_sum, shared_ + stage_offset_ + lowered_.grad_sum_offset};
  }

  [[nodiscard]] FREENORM_DEVICE bool has_grad_sum() const {
    return params_.grad_sum.data != nullptr;
  }

  // begin_stage and finish_stage request a row's operands, each as soon as the stage's old ones
  // have been read.
  FREENORM_DEVICE void begin_stage(int row) const {
    statistics().request(row, row_loop_.has(row));
    grad_output().request(row_loop_.at(row));
    x().request(row_loop_.at(row));
  }

  FREENORM_DEVICE void finish_stage(int row) {
    if (has_grad_sum()) {
      grad_sum().request(row_loop_.at(row));
    }
    cp_async_commit();
    stage_offset_ = (lowered_.stages - 1) * lowered_.stage_bytes - stage_offset_;
  }

  const StreamingBackwardParams& params_;
  const Lowered& lowered_;
  std::byte* shared_;
  RowLoop<kAccess> row_loop_;
  AnyRowGroup& row_group_;
  int stage_offset_ = 0;
  Segment gain_ = row_loop_.at(0);
  Segment grad_norm_weight_ = row_loop_.at(0);
  Segment grad_norm_bias_ = row_loop_.at(0);
  Segment grad_bias_ = row_loop_.at(0);
};

template <Access kAccess, class AnyRowGroup>
__global__ __launch_bounds__(kMaxThreadsPerRow, 1) void streaming_backward_kernel(
    const __grid_constant__ StreamingBackwardParams params,
    const __grid_constant__ Lowered lowered) {
  extern __shared__ __align__(16) std::byte shared_memory[];
  AnyRowGroup row_group;
  row_group.prepare();
  PartScheduler::for_each_part(lowered.queues, [&](int part) FREENORM_INLINE_LAMBDA {
    BackwardRowLoop<kAccess, AnyRowGroup>(params, lowered, shared_memory, row_group, part).run();
  });
}

cudaError_t launch_pass(const StreamingBackwardParams& params, const StreamingGrid& shape,
                        RowPass pass, cudaStream_t stream) {
  const auto stage_bytes_of = [&](const ConstMatrix& operand) {
    return operand.data == nullptr ? 0 : prefetch_stage_bytes(shape.access, operand.dtype);
  };
  const int x_offset = kGradOutputOffset + stage_bytes_of(params.grad_output);
  const int grad_sum_offset = x_offset + stage_bytes_of(params.x);
  const int stage_bytes = grad_sum_offset + stage_bytes_of(params.grad_sum);
  const int room = params.shared_bytes - PartScheduler::kSharedBytes -
                   (shape.in_clusters ? SplitRowGroup::kSharedBytes : RowGroup::kSharedBytes);
  const int stages = 2 * stage_bytes <= room ? 2 : 1;
  // Two whole stages of kFullBytes in flight are more than DRAM needs, and cost it a tenth of its
  // speed.
  constexpr std::int64_t kFullBytes = 28 * 1024;
  const std::int64_t cta_bytes = shape.row_groups * params.x.columns / shape.segments *
                                 (size_of(params.grad_output.dtype) + size_of(params.x.dtype));
  const Lowered lowered{
      .queues = {shape, params.queues},
      .norm = {.pass = pass,
               .corrects_rounding = params.corrects_rounding,
               .subtracts_mean = params.norm.subtracts_mean,
               .eps = params.norm.eps,
               .count = static_cast<float>(params.x.columns),
               .segment_sums = params.segment_sums},
      .stages = stages,
      .stage_bytes = stage_bytes,
      .x_offset = x_offset,
      .grad_sum_offset = grad_sum_offset,
      .needs_grad_input = params.needs_grad_input(),
      .requests_early = stages == 1 || shape.row_groups == 1 || cta_bytes < kFullBytes};
  Grid grid = grid_of(shape, lowered.stages * stage_bytes);
  grid.cluster_size = shape.in_clusters ? shape.segments : 0;
  const Access access =
      with_shared_dtype(shape.access, params.grad_output, params.x, params.grad_sum,
                        params.grad_input, params.grad_input_copy);
  const auto kernel = find_instance<kAccesses>(access, [&]<Access kAccess>() {
    return shape.in_clusters ? streaming_backward_kernel<kAccess, SplitRowGroup>
                             : streaming_backward_kernel<kAccess, RowGroup>;
  });
  const cudaError_t error =
      raise_limits(reinterpret_cast<const void*>(kernel), {.shared_bytes = room});
  return error != cudaSuccess ? error : launch_plain(kernel, grid, stream, params, lowered);
}

cudaError_t launch_passes(const StreamingBackwardParams& params, const StreamingGrid& shape,
                          cudaStream_t stream) {
  if (!shape.takes_two_passes() || !params.needs_grad_input()) {
    return launch_pass(params, shape, RowPass::kBoth, stream);
  }
  StreamingBackwardParams measuring = params;
  measuring.grad_sum = {};
  const cudaError_t error = launch_pass(measuring, shape, RowPass::kMeasure, stream);
  return error != cudaSuccess ? error : launch_pass(params, shape, RowPass::kApply, stream);
}

}  // namespace

cudaError_t launch_streaming_backward(const StreamingBackwardParams& params,
                                      const StreamingGrid& shape, cudaStream_t stream) {
  const cudaError_t error = shape.parts() > 0 ? launch_passes(params, shape, stream) : cudaSuccess;
  const std::array sums{params.grad_norm_weight, params.grad_norm_bias, params.grad_bias};
  return error != cudaSuccess ? error : launch_add_parts(sums, shape, stream);
}

}  // namespace freenorm::detail
