// The kernel is a persistent row loop in which each row group walks down a strip of adjacent rows.
// A thread keeps the sums for all the parameters in registers, and the parameters themselves in
// shared memory. It leaves the sums of a sample as it comes to the end of each run. See RowStrips.
#include "device/kernel_limits.h"
#include "streaming/block/block_backward.h"
#include "streaming/block/block_inputs.cuh"
#include "streaming/block/sample_sums.h"
#include "streaming/row_backward.cuh"

namespace freenorm::detail {
namespace {

// The seed's value. If it stayed in registers, so would the keys of all the generator's rounds.
FREENORM_DEVICE std::uint64_t& dropout_key() {
  __shared__ std::uint64_t key;
  return key;
}

template <Access kAccess>
class BlockRowLoop {
  using Segment = typename RowLoop<kAccess>::Segment;
  using Request = typename BlockInputs<kAccess>::Request;
  using Input = BlockInput;
  using Sum = ParameterSums;

 public:
  FREENORM_DEVICE BlockRowLoop(const BlockBackwardParams& params, const RowQueues& queues, int part,
                               std::byte* shared, RowGroup& row_group)
      : params_(params),
        queues_(queues),
        shared_(shared),
        row_group_(row_group),
        row_loop_(queues, part, params.grad_output()),
        inputs_(params, row_loop_, shared),
        row_(params.strips.begin(part * blockDim.y + threadIdx.y)) {}

  FREENORM_DEVICE void run() {
#pragma unroll 1
    for (int stage = 0; stage < params_.stages; ++stage) {
      inputs_.request_early({row_ahead(stage), true});
      inputs_.request_late({row_ahead(stage), true});
    }
    begin_run();
    PartScheduler::claim_next(queues_);
    // All the row groups go round equally often, as they may share warps.
#pragma unroll 1
    while (left_ > 0) {
      process_row();
      --left_;
      if (++row_ == run_end_) {
        leave_run();
        begin_run();
      }
    }
    cp_async_wait<0>();  // Frees the stages, so that they can serve as scratch.
#pragma unroll
    for (int index = 0; index < Sum::kCount; ++index) {
      if (const Sum& sum = params_.sums[index]; sum.wanted() && sum.kind != Sum::Kind::kSamples) {
        row_loop_.leave_part(sum.parts, sums_[index], shared_);
      }
    }
  }

 private:
  FREENORM_DEVICE void process_row() {
    Segment gradient = row_loop_.at(row_);
    inputs_.wait();
    inputs_[Input::kGradOutput].read(gradient, Replace{});
    if (params_.norm.is_present) {
      through_norm(gradient);
    } else {
      inputs_.request_early(next());
    }

    inputs_.wait();
    if (inputs_.has(Input::kGradSum)) {
      inputs_[Input::kGradSum].read(gradient, Add{});
    }
    gradient.write(params_.grad_input);
    gradient.write(params_.grad_input_copy);

    if (params_.dropout.is_present()) {
      gradient.drop_out(params_.dropout, dropout_key(), row_);
    }
    through_scale(gradient);
    if (params_.branch_norm.is_present) {
      through_branch_norm(gradient);
    } else {
      inputs_.request_late(next());
    }
    gradient.write(params_.grad_term);
    add_to(Sum::kBias, gradient);
  }

  FREENORM_DEVICE void through_norm(Segment& gradient) {
    if (inputs_.has(Input::kGradOutputCopy)) {
      inputs_[Input::kGradOutputCopy].read(gradient, Add{});
    }
    const RowStatistics own = inputs_.norm_statistics().read();
    Segment normalized = row_loop_.at(row_);
    inputs_[Input::kX].read(normalized, Replace{});
    if (!params_.norm.backward.corrects_rounding) {
      normalized.zip([&](float& value) { value = (value - own.mean) * own.rstd; });
    }
    add_products_to(Sum::kNormWeight, gradient, normalized);
    add_to(Sum::kNormBias, gradient);
    apply_gain(gradient, Input::kWeight, params_.norm);
    inputs_.request_early(next());
    to_grad_input(params_.norm, gradient, normalized, own.rstd);
  }

  FREENORM_DEVICE void through_scale(Segment& gradient) {
    if (wants(Sum::kScale)) {
      // What the scale multiplied is the saved row, after any norm's gain and bias.
      Segment scaled = row_loop_.at(row_);
      inputs_[Input::kBranchRows].read(scaled, Replace{});
      apply_gain(scaled, Input::kBranchWeight, params_.branch_norm);
      inputs_.read_vector(Input::kBranchBias, row_, scaled, Add{});
      add_products_to(Sum::kScale, gradient, scaled);
    }
    inputs_.read_vector(Input::kScale, row_, gradient, Multiply{});
    if (params_.sample_factors.data != nullptr) {
      gradient.zip([&](float& g) { g *= sample_factor_; });
    }
  }

  FREENORM_DEVICE void through_branch_norm(Segment& gradient) {
    gradient.clear_outside();  // The other norm has left values there, which this one would sum.
    const float rstd = inputs_.branch_statistics().read().rstd;
    Segment normalized = row_loop_.at(row_);
    inputs_[Input::kBranchRows].read(normalized, Replace{});
    add_products_to(Sum::kBranchWeight, gradient, normalized);
    add_to(Sum::kBranchBias, gradient);
    apply_gain(gradient, Input::kBranchWeight, params_.branch_norm);
    inputs_.request_late(next());
    to_grad_input(params_.branch_norm, gradient, normalized, rstd);
  }

  // Turns the gradient of a normalized row into that of the norm's input.
  FREENORM_DEVICE void to_grad_input(const BlockNorm& norm, Segment& gradient,
                                     const Segment& normalized, float rstd) {
    if (norm.needs_grad_input) {
      RowBackward<kAccess>(norm.backward, row_, row_loop_.has(row_))
          .find_formula(row_group_, gradient, normalized, rstd, [&](InputGradient apply) {
            gradient.zip([&](float& g, float n) { g = apply(g, n); }, normalized);
          });
    }
  }

  FREENORM_DEVICE void apply_gain(Segment& values, int weight, const BlockNorm& norm) const {
    inputs_.read_vector(weight, row_, values,
                        [&](float value, float each) { return value * (norm.gain_offset + each); });
  }

  [[nodiscard]] FREENORM_DEVICE bool wants(int sum) const { return params_.sums[sum].wanted(); }

  FREENORM_DEVICE void add_to(int sum, const Segment& values) {
    if (wants(sum)) {
      sums_[sum].zip([](float& total, float value) { total += value; }, values);
    }
  }

  FREENORM_DEVICE void add_products_to(int sum, const Segment& left, const Segment& right) {
    if (wants(sum)) {
      sums_[sum].zip([](float& total, float a, float b) { total = fmaf(a, b, total); }, left,
                     right);
    }
  }

  FREENORM_DEVICE void begin_run() {
    run_end_ = params_.strips.run_end(row_, left_);
    if (params_.sample_factors.data != nullptr) {
      const ConstVector own = row_as_vector(params_.sample_factors, params_.strips.sample_of(row_));
      sample_factor_ = row_loop_.has(row_) ? element_or(own, 0, 0) : 0;
    }
  }

  // Moves the sums of the run that has just ended into its slot.
  FREENORM_DEVICE void leave_run() {
    const std::int64_t pitch = slot_columns(static_cast<int>(params_.grad_output().columns));
    const std::int64_t offset = params_.strips.slot_of(row_ - 1) * pitch;
#pragma unroll
    for (int index = 0; index < Sum::kMostPerSample; ++index) {
      if (const Sum& sum = params_.sums[index]; sum.kind == Sum::Kind::kSamples) {
        Segment placed = row_loop_.at(0);
        placed.zip([](float& value, float total) { value = total; }, sums_[index]);
        placed.write({sum.parts + offset, DType::kFloat32});
        sums_[index].zip([](float& total) { total = 0; });
      }
    }
  }

  // Past the strip, it returns a row that the matrix lacks.
  [[nodiscard]] FREENORM_DEVICE int row_ahead(int steps) const {
    return steps < left_ ? row_ + steps : params_.strips.rows;
  }

  [[nodiscard]] FREENORM_DEVICE Request next() const {
    return {row_ahead(params_.stages), row_ + params_.stages >= run_end_};
  }

  const BlockBackwardParams& params_;
  const RowQueues& queues_;
  std::byte* shared_;
  RowGroup& row_group_;
  RowLoop<kAccess> row_loop_;
  BlockInputs<kAccess> inputs_;
  int row_;
  int left_ = params_.strips.strip_rows;  // The strip's rows from `row_` on.
  int run_end_ = 0;
  float sample_factor_ = 0;
  Segment sums_[Sum::kCount] = {row_loop_.at(0), row_loop_.at(0), row_loop_.at(0),
                                row_loop_.at(0), row_loop_.at(0), row_loop_.at(0)};
};

static_assert(BlockInputs<Access::kChunks>::kSharedBytes + RowGroup::kSharedBytes +
                  PartScheduler::kSharedBytes + sizeof(std::uint64_t) <=
              kBlockStaticBytes);
static_assert(ParameterSums::kCount <= kMaxColumnSums);

template <Access kAccess>
__global__ __launch_bounds__(kBlockThreads, 1) void block_backward_kernel(
    const __grid_constant__ BlockBackwardParams params, const __grid_constant__ RowQueues queues) {
  extern __shared__ __align__(16) std::byte shared_memory[];
  if (params.dropout.is_present()) {
    if (threadIdx.x == 0 && threadIdx.y == 0) {
      dropout_key() = *params.dropout.seed;
    }
    __syncthreads();  // Guards reading the key.
  }
  RowGroup row_group;
  PartScheduler::for_each_part(queues, [&](int part) FREENORM_INLINE_LAMBDA {
    BlockRowLoop<kAccess>(params, queues, part, shared_memory, row_group).run();
  });
}

cudaError_t launch_pass(const BlockBackwardParams& params, const StreamingGrid& shape,
                        cudaStream_t stream) {
  const auto kernel = shape.access == Access::kChunks ? block_backward_kernel<Access::kChunks>
                                                      : block_backward_kernel<Access::kElements>;
  const cudaError_t error = raise_limits(reinterpret_cast<const void*>(kernel),
                                         {.shared_bytes = params.shared_bytes - kBlockStaticBytes});
  const Grid grid = grid_of(shape, shape.warps() * params.stages * params.warp_stage_bytes);
  return error != cudaSuccess
             ? error
             : launch_plain(kernel, grid, stream, params, RowQueues(shape, params.queues));
}

cudaError_t launch_passes(const BlockBackwardParams& params, const StreamingGrid& shape,
                          cudaStream_t stream) {
  for (const auto norm : {&BlockBackwardParams::norm, &BlockBackwardParams::branch_norm}) {
    if ((params.*norm).backward.pass == RowPass::kApply) {
      const cudaError_t error = launch_pass(params.measuring(norm), shape, stream);
      if (error != cudaSuccess) {
        return error;
      }
    }
  }
  return launch_pass(params, shape, stream);
}

cudaError_t launch_totals(const BlockBackwardParams& params, const StreamingGrid& shape,
                          cudaStream_t stream) {
  using enum ParameterSums::Kind;
  std::array<ColumnSums, ParameterSums::kCount> vectors;
  std::ranges::transform(params.sums, vectors.begin(), [](const ParameterSums& sums) {
    const Vector totals{sums.totals.data, sums.totals.dtype, sums.totals.columns};
    return sums.kind == kColumns ? ColumnSums{totals, sums.parts} : ColumnSums{};
  });
  const auto columns = static_cast<int>(params.grad_output().columns);
  const SlotLayout of_runs{params.strips, columns, slot_columns(columns)};
  // The parts of a single number are added as the slots of one sample.
  const SlotLayout of_parts{{shape.parts(), 1, shape.parts()}, columns, shape.part_columns()};
  cudaError_t error = launch_add_parts(vectors, shape, stream);
  error = error != cudaSuccess ? error : launch_add_slots(params.sums, kSamples, of_runs, stream);
  return error != cudaSuccess ? error : launch_add_slots(params.sums, kNumber, of_parts, stream);
}

}  // namespace

cudaError_t launch_block_backward(const BlockBackwardParams& params, const StreamingGrid& shape,
                                  cudaStream_t stream) {
  const cudaError_t error = shape.parts() > 0 ? launch_passes(params, shape, stream) : cudaSuccess;
  return error != cudaSuccess ? error : launch_totals(params, shape, stream);
}

}  // namespace freenorm::detail
