// A row group sweeps its row up to three times: to measure the branch's term, to measure the sum,
// and to write the output. A row of one segment stays in registers throughout. A longer one is read
// again in each sweep.
#include "streaming/block/block_norm.h"
#include "streaming/forward_row.cuh"
#include "streaming/row_segment.cuh"

namespace freenorm::detail {
namespace {

template <Access kAccess, bool kIsOneSegment>
class BlockRow {
  static constexpr int kThreadColumns = width_of(kAccess) * unpacked_chunks(kAccess);
  using Segment = RowSegment<kAccess, kThreadColumns>;

 public:
  FREENORM_DEVICE BlockRow(const StreamingNormParams& params, const SampleAffineParams& affine)
      : params_(params), affine_(affine) {}

  FREENORM_DEVICE void run() {
    // The residuals are loaded only after x has come, so this overlaps their trips to DRAM.
    segment_.prefetch(params_.residual);
    segment_.prefetch(params_.post_residual);
    const DropoutParams& dropout = params_.branch.dropout;
    key_ = dropout.is_present() ? *dropout.seed : 0;
    load_term();
    if (params_.branch.has_norm) {
      measure_term();
    }
    const Moments moments = form_sum();
    if (!params_.skips_norm) {
      write_norm(leave_statistics<false>(params_, moments));
    }
  }

 private:
  FREENORM_DEVICE void measure_term() {
    const NormParams& norm = params_.branch.norm;
    Moments moments;
    sweep([&] { load_term(); }, [&] { measure(moments, norm); });
    term_scaling_ = {moments.mean, rstd(moments, norm.eps)};
    if (threadIdx.x == 0 && has_row() && params_.branch_rstd != nullptr) {
      params_.branch_rstd[own_row()] = term_scaling_.rstd;
    }
  }

  // Returns the sum's moments or, if it has no norm, writes it as the output.
  FREENORM_DEVICE Moments form_sum() {
    Moments moments;
    sweep([&] { load_term(); },
          [&]() FREENORM_INLINE_LAMBDA {
            term_to_sum(params_.branch_rows);
            params_.skips_norm ? segment_.write(params_.output) : measure(moments, params_.norm);
          });
    return moments;
  }

  FREENORM_DEVICE void write_norm(RowScaling scaling) {
    const auto load_sum = [&]() FREENORM_INLINE_LAMBDA {
      load_term();
      term_to_sum({});
    };
    sweep(load_sum, [&]() FREENORM_INLINE_LAMBDA {
      segment_.write(params_.sum);
      segment_.write(params_.sum_copy);
      normalize(scaling);
      segment_.write(params_.normalized);
      apply_affine(own_vector(affine_.weight), affine_.gain_offset, own_vector(affine_.bias));
      segment_.read(params_.post_residual, Add{});
      segment_.write(params_.output);
      segment_.write(params_.output_copy);
    });
  }

  // Calls `visit()` with each segment in `segment_`. It begins with the one that is there already,
  // and goes round the row from there, calling `load()` for each of the others.
  template <class Load, class Visit>
  FREENORM_DEVICE void sweep(Load load, Visit visit) {
    const int first = start_;
    while (true) {
      visit();
      const int next = columns() - start_ > span() ? start_ + span() : 0;
      if (kIsOneSegment || next == first) {
        return;
      }
      start_ = next;
      segment_ = empty_segment();
      load();
    }
  }

  FREENORM_DEVICE void load_term() {
    segment_.read(params_.x, Replace{});
    segment_.read(params_.bias, Add{});
  }

  FREENORM_DEVICE void term_to_sum(const Matrix& saved_rows) {
    const BranchParams& branch = params_.branch;
    if (branch.has_norm) {
      normalize(term_scaling_);
    }
    segment_.write(saved_rows);
    if (branch.has_norm) {
      apply_affine(branch.norm.weight, branch.norm.gain_offset, branch.norm.bias);
    }
    if (branch.dropout.is_present()) {
      segment_.drop_out(branch.dropout, key_, row_in_call());
    }
    if (const ConstVector scale = own_vector(branch.scale); scale.size == 1) {
      const float factor = element_or(scale, 0, 1);
      segment_.zip([&](float& value) { value *= factor; });
    } else {
      segment_.read(scale, Multiply{});
    }
    segment_.read(params_.residual, Add{});
  }

  // Takes the segment into the moments of its row.
  FREENORM_DEVICE void measure(Moments& row, const NormParams& norm) {
    const Moments own = row_moments(row_group_, segment_, piece().size(), norm.subtracts_mean);
    row = kIsOneSegment || row.count == 0 ? own : merge(row, own);
  }

  FREENORM_DEVICE void normalize(RowScaling scaling) {
    segment_.zip([&](float& value) { value = (value - scaling.mean) * scaling.rstd; });
  }

  FREENORM_DEVICE void apply_affine(const ConstVector& weight, float gain_offset,
                                    const ConstVector& bias) {
    segment_.read(weight, [&](float value, float each) { return value * (gain_offset + each); });
    segment_.read(bias, Add{});
  }

  // The vector of the row's sample. It is absent for a row past the last.
  [[nodiscard]] FREENORM_DEVICE ConstVector own_vector(const SampleVectors& vectors) const {
    if (!vectors.is_present() || !has_row()) {
      return {};
    }
    const int sample = vectors.values.rows > 1 ? vectors.sample_of(row_in_call()) : 0;
    return row_as_vector(vectors.values, sample);
  }

  [[nodiscard]] FREENORM_DEVICE bool has_row() const { return own_row() < params_.x.rows; }
  [[nodiscard]] FREENORM_DEVICE int row_in_call() const {
    return static_cast<int>(params_.first_row + own_row());
  }
  [[nodiscard]] FREENORM_DEVICE int columns() const { return static_cast<int>(params_.x.columns); }
  static FREENORM_DEVICE int span() { return blockDim.x * kThreadColumns; }
  [[nodiscard]] FREENORM_DEVICE RowPiece piece() const {
    return RowPiece::of(kAccess, own_row(), columns(), start_, span());
  }
  [[nodiscard]] FREENORM_DEVICE Segment empty_segment() const {
    return {own_row(), if_row_exists(params_, piece())};
  }

  const StreamingNormParams& params_;
  const SampleAffineParams& affine_;
  RowGroup row_group_;
  std::uint64_t key_ = 0;
  RowScaling term_scaling_ = {};
  int start_ = 0;  // The first column of `segment_`.
  Segment segment_ = empty_segment();
};

template <Access kAccess, bool kIsOneSegment>
__global__ __launch_bounds__(kMaxThreadsPerRow, 1) void block_norm_kernel(
    const __grid_constant__ StreamingNormParams params,
    const __grid_constant__ SampleAffineParams affine) {
  admit_next_kernel();
  BlockRow<kAccess, kIsOneSegment>(params, affine).run();
}

// The norm's own weight and bias, as those of a single sample.
SampleAffineParams as_sample_affine(const NormParams& norm) {
  return {{as_row(norm.weight)}, {as_row(norm.bias)}, norm.gain_offset};
}

}  // namespace

cudaError_t launch_block_norm(const StreamingNormParams& params, cudaStream_t stream) {
  const SampleAffineParams affine = params.sample_affine.value_or(as_sample_affine(params.norm));
  const ConstMatrix& x = params.x;
  const BranchParams& branch = params.branch;
  const ConstMatrix& scale = branch.scale.values;
  const bool in_chunks =
      (scale.columns == 1 || suits_chunks(scale)) &&
      allows_chunks(x.columns, x, params.bias, branch.norm.weight, branch.norm.bias,
                    params.branch_rows, params.residual, params.sum, params.sum_copy,
                    params.normalized, affine.weight.values, affine.bias.values,
                    params.post_residual, params.output, params.output_copy);
  const Access access = in_chunks ? Access::kChunks : Access::kElements;
  const ForwardGrid shape = ForwardGrid::unpacked(x.rows, x.columns, access);
  const auto for_chunks = shape.chunks_each <= unpacked_chunks(access)
                              ? block_norm_kernel<Access::kChunks, true>
                              : block_norm_kernel<Access::kChunks, false>;
  return launch_plain(in_chunks ? for_chunks : block_norm_kernel<Access::kElements, false>,
                      grid_of(shape, x.rows), stream, params, affine);
}

}  // namespace freenorm::detail
