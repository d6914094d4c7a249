// The passes are persistent row loops, in which a row group holds one token. The token's operands
// wait in shared memory, and are read from there as often as they are needed.
#include <array>

#include "attention/wide_stream/passes.h"
#include "device/kernel_limits.h"
#include "norm/row_gradient.h"
#include "streaming/row_group.cuh"
#include "streaming/row_prefetcher.cuh"

namespace freenorm::detail {
namespace {

constexpr int kMostStages = 2;
constexpr int kStaticBytes = 2048;  // At most this is taken by the row group and the scheduler.

// The operands, in the order in which the passes begin to read them.
enum Operand : std::uint8_t { kQ, kAttended, kGradOutput, kGradQueries };

// Where an operand lies in a stage. q and the output's gradient have room for fp32.
constexpr int offset_of(int operand) {
  const int wide_before = (operand > kQ ? 1 : 0) + (operand > kGradOutput ? 1 : 0);
  return (operand + wide_before) * kRowLoopScratchBytes / 2;
}

template <WidePass kPass>
class WideRowLoop {
  using Rows = RowLoop<Access::kChunks>;
  using Segment = Rows::Segment;
  static constexpr int kOperands = static_cast<int>(kPass) + 1;

 public:
  static constexpr int kStageBytes = offset_of(kOperands);
  static_assert(kStageBytes + kStaticBytes <= kLeastSharedBytes);

  static FREENORM_HOST_DEVICE int stages_in(int shared_bytes) {
    return kMostStages * kStageBytes + kStaticBytes <= shared_bytes ? kMostStages : 1;
  }

  FREENORM_DEVICE WideRowLoop(const WidePassParams& params, const RowQueues& queues, int part,
                              std::byte* shared)
      : params_(params),
        options_(params.options),
        shared_(shared),
        row_loop_(queues, part, params.q, params.sequences),
        count_(static_cast<float>(params.q.columns)) {}

  FREENORM_DEVICE void run() {
    for (int stage = 0; stage < stages(); ++stage) {
      refill_stage(row_loop_.first_row() + stage * row_loop_.row_increment());
    }
    clear_padding();
    row_loop_.for_each_row([&](int row) {
      stages() == 1 ? cp_async_wait<0>() : cp_async_wait<kMostStages - 1>();
      result_of(row).write(params_.result);
      refill_stage(row + stages() * row_loop_.row_increment());
    });
    cp_async_wait<0>();  // Frees the stages, so that they can serve as scratch.
    if constexpr (kPass >= WidePass::kGradAttended) {
      row_loop_.leave_part(params_.gain_sums, gain_sums_, shared_);
      row_loop_.leave_part(params_.bias_sums, bias_sums_, shared_);
    }
  }

 private:
  [[nodiscard]] FREENORM_DEVICE int stages() const { return stages_in(params_.shared_bytes); }

  FREENORM_DEVICE Segment result_of(int row) {
    Segment normalized = row_loop_.at(row);
    prefetcher(kQ).read(normalized, Replace{});
    const float pre_rstd = options_.has_pre_norm ? normalize(normalized, row, params_.pre_norm) : 1;
    Segment values = normalized;
    apply_gain(values, params_.pre_norm);
    values.read(params_.pre_norm.bias, Add{});
    if constexpr (kPass == WidePass::kQueries) {
      return values;
    }
    if constexpr (kPass == WidePass::kGradAttended) {
      values.write(params_.queries);
    }

    add_inner_residual(kAttended, values);
    const float post_rstd = options_.has_post_norm ? normalize(values, row, params_.post_norm) : 1;
    if constexpr (kPass == WidePass::kOutput) {
      apply_gain(values, params_.post_norm);
      return with_outer_residual(kQ, values);
    }

    Segment gradient = row_loop_.at(row);
    prefetcher(kGradOutput).read(gradient, Replace{});
    if (options_.has_post_norm) {
      differentiate_norm<kPass == WidePass::kGradAttended>(gradient, values, post_rstd,
                                                           params_.post_norm);
    }
    if constexpr (kPass == WidePass::kGradAttended) {
      return gradient;
    }

    add_inner_residual(kGradQueries, gradient);
    if (options_.has_pre_norm) {
      bias_sums_.zip([](float& sum, float g) { sum += g; }, gradient);
      differentiate_norm<true>(gradient, normalized, pre_rstd, params_.pre_norm);
    }
    return with_outer_residual(kGradOutput, gradient);
  }

  // Normalizes `values`, and returns the rstd. A row past the last gets an rstd of zero, so that it
  // adds nothing to any sum.
  FREENORM_DEVICE float normalize(Segment& values, int row, const NormParams& norm) {
    const auto sums_around = [&](float pivot) {
      Sums own;
      values.for_each([&](float value) { own.add(value - pivot); });
      return row_group_.sums(Floats<2>{own.values, own.squares}, Rows::sync_row_group);
    };
    const float pivot = norm.subtracts_mean ? divide_by_count(sums_around(0)[0], count_) : 0;
    const auto sums = sums_around(pivot);
    const Moments moments =
        moments_around(pivot, count_, norm.subtracts_mean ? sums[0] : 0, sums[1]);
    const float row_rstd = row_loop_.has(row) ? rstd(moments, norm.eps) : 0;
    values.for_each([&](float& value) { value = (value - moments.mean) * row_rstd; });
    return row_rstd;
  }

  // Turns the gradient of a norm's output into that of its input.
  template <bool kSumsGain>
  FREENORM_DEVICE void differentiate_norm(Segment& gradient, const Segment& normalized,
                                          float row_rstd, const NormParams& norm) {
    if constexpr (kSumsGain) {
      gain_sums_.zip([](float& sum, float g, float n) { sum = fmaf(g, n, sum); }, gradient,
                     normalized);
    }
    apply_gain(gradient, norm);
    GradientSums own;
    gradient.zip([&](float g, float n) { own = {own.values + g, fmaf(g, n, own.products)}; },
                 normalized);
    const auto sums = row_group_.sums(Floats<2>{own.values, own.products}, Rows::sync_row_group);
    const InputGradient apply =
        input_gradient({norm.subtracts_mean ? sums[0] : 0, sums[1]}, count_, row_rstd);
    gradient.zip([&](float& g, float n) { g = apply(g, n); }, normalized);
  }

  static FREENORM_DEVICE void apply_gain(Segment& values, const NormParams& norm) {
    values.read(norm.weight,
                [&](float value, float weight) { return value * (norm.gain_offset + weight); });
  }

  // Replaces `values`, the inner residual, by its sum with `term`, or by `term` alone if there is
  // no inner residual.
  FREENORM_DEVICE void add_inner_residual(Operand term, Segment& values) const {
    prefetcher(term).read(values, [&](float residual, float value) {
      return options_.inner_residual ? value + residual : value;
    });
  }

  FREENORM_DEVICE Segment with_outer_residual(Operand residual, Segment values) const {
    if (options_.outer_residual) {
      prefetcher(residual).read(values, Add{});
    }
    return values;
  }

  FREENORM_DEVICE void clear_padding() const {
    if (params_.sequences.is_varlen()) {
      const int first_token = params_.sequences.offset(0);
      const Rows all = row_loop_.with_padding(params_.q);
      for (int row = all.first_row(); all.has(row); row += all.row_increment()) {
        if (row < first_token || !row_loop_.has(row)) {
          all.at(row).write(params_.result);
        }
      }
    }
  }

  [[nodiscard]] FREENORM_DEVICE RowPrefetcher<Access::kChunks> prefetcher(Operand operand) const {
    const ConstMatrix& matrix = operand == kQ            ? params_.q
                                : operand == kAttended   ? params_.attended
                                : operand == kGradOutput ? params_.grad_output
                                                         : params_.grad_queries;
    return {matrix, shared_ + stage_ * kStageBytes + offset_of(operand)};
  }

  // Requests a row for the current stage, and moves on to the next.
  FREENORM_DEVICE void refill_stage(int row) {
#pragma unroll
    for (int operand = 0; operand < kOperands; ++operand) {
      prefetcher(static_cast<Operand>(operand)).request(row_loop_.at(row));
    }
    cp_async_commit();
    stage_ = stages() - 1 - stage_;
  }

  const WidePassParams& params_;
  const NormOptions& options_;
  std::byte* shared_;
  Rows row_loop_;
  RowGroup row_group_;
  float count_;
  int stage_ = 0;
  Segment gain_sums_ = row_loop_.at(0);
  Segment bias_sums_ = row_loop_.at(0);
};

template <WidePass kPass>
__global__ __launch_bounds__(kMaxThreadsPerRow,
                             1) void wide_pass_kernel(const __grid_constant__ WidePassParams params,
                                                      const __grid_constant__ RowQueues queues) {
  extern __shared__ __align__(16) std::byte shared_memory[];
  PartScheduler::for_each_part(queues, [&](int part) FREENORM_INLINE_LAMBDA {
    WideRowLoop<kPass>(params, queues, part, shared_memory).run();
  });
}

template <WidePass kPass>
cudaError_t launch(const WidePassParams& params, const StreamingGrid& shape, int most_shared_bytes,
                   cudaStream_t stream) {
  using Loop = WideRowLoop<kPass>;
  const Grid grid = grid_of(shape, Loop::stages_in(params.shared_bytes) * Loop::kStageBytes);
  const cudaError_t error = raise_limits(reinterpret_cast<const void*>(wide_pass_kernel<kPass>),
                                         {.shared_bytes = most_shared_bytes - kStaticBytes});
  return error != cudaSuccess ? error
                              : launch_plain(wide_pass_kernel<kPass>, grid, stream, params,
                                             RowQueues(shape, params.queues));
}

}  // namespace

cudaError_t launch_wide_pass(WidePass pass, const WidePassParams& params,
                             const StreamingGrid& shape, int most_shared_bytes,
                             cudaStream_t stream) {
  using enum WidePass;
  constexpr std::array kLaunches{launch<kQueries>, launch<kOutput>, launch<kGradAttended>,
                                 launch<kGradQ>};
  const cudaError_t error = shape.parts() > 0 ? kLaunches[static_cast<int>(pass)](
                                                    params, shape, most_shared_bytes, stream)
                                              : cudaSuccess;
  const std::array sums{params.gain_sums, params.bias_sums};
  return error != cudaSuccess ? error : launch_add_parts(sums, shape, stream);
}

}  // namespace freenorm::detail
