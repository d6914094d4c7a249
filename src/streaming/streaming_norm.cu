// A row group keeps a row in registers between finding its moments and writing it. A row that is
// too long for that is taken in segments, and read a second time. The norm of a 16-bit x alone has
// a kernel of its own, which keeps the row packed.
#include <array>

#include "device/built_dtypes.h"
#include "streaming/block/block_norm.h"
#include "streaming/forward_row.cuh"
#include "streaming/packed_row.cuh"

namespace freenorm::detail {
namespace {

#ifdef __CUDA_ARCH__
constexpr int kArchitecture = __CUDA_ARCH__;
#else
constexpr int kArchitecture = 0;
#endif

// To keep DRAM busy, an SM needs the loads of two of the largest row groups in flight. Their
// registers leave no room for a loop over segments, or for branches on the dtypes of chunks. Later
// GPUs would spill.
constexpr int ctas_per_sm(Access access, bool is_one_segment) {
  const bool has_room = is_one_segment && (access == Access::kElements || knows_dtype(access));
  return has_room && kArchitecture < (is_ragged(access) ? 1000 : 1200) ? 2 : 1;
}

template <Access kAccess, bool kIsOneSegment>
__global__ __launch_bounds__(
    kMaxThreadsPerRow,
    ctas_per_sm(kAccess,
                kIsOneSegment)) void streaming_norm_kernel(const __grid_constant__
                                                               StreamingNormParams params) {
  admit_next_kernel();
  constexpr int kThreadColumns = width_of(kAccess) * unpacked_chunks(kAccess);
  const int columns = static_cast<int>(params.x.columns);
  const int span = blockDim.x * kThreadColumns;
  const auto piece_at = [&](int start) {
    return RowPiece::of(kAccess, own_row(), columns, start, span);
  };
  const auto load = [&](int start) {
    RowSegment<kAccess, kThreadColumns> segment(own_row(), if_row_exists(params, piece_at(start)));
    segment.read(params.x, Replace{});
    segment.read(params.bias, Add{});
    segment.read(params.residual, Add{});
    return segment;
  };

  RowGroup row_group;
  int start = 0;
  auto segment = load(start);
  const auto segment_moments = [&] {
    return row_moments(row_group, segment, piece_at(start).size(), params.norm.subtracts_mean);
  };
  Moments moments = segment_moments();
  while (!kIsOneSegment && chunked_columns(kAccess, columns) - start > span) {
    start += span;
    segment = load(start);
    moments = merge(moments, segment_moments());
  }
  const RowScaling scaling = leave_statistics<!kIsOneSegment>(params, moments);

  // The segments are written in reverse: the last segment is still in registers, and those before
  // it are freshest in cache.
  while (true) {
    segment.write(params.sum);
    segment.write(params.sum_copy);
    segment.for_each([&](float& value) { value = (value - scaling.mean) * scaling.rstd; });
    segment.write(params.normalized);
    segment.read(params.norm.weight, [&](float value, float weight) {
      return value * (params.norm.gain_offset + weight);
    });
    segment.read(params.norm.bias, Add{});
    segment.read(params.post_residual, Add{});
    segment.write(params.output);
    if (start == 0) {
      return;
    }
    start -= span;
    segment = load(start);
  }
}

template <Access kAccess>
__global__
__launch_bounds__(kMaxThreadsPerRow, ctas_per_sm(kAccess, true)) void packed_streaming_norm_kernel(
    const __grid_constant__ StreamingNormParams params, int chunks_each, bool has_fp32_parameters) {
  admit_next_kernel();
  const NormParams& norm = params.norm;
  const int columns = static_cast<int>(params.x.columns);
  const RowPiece piece = RowPiece::of(kAccess, own_row(), columns, 0, columns);
  const PackedRow<kAccess> row(params.x, own_row(), if_row_exists(params, piece), chunks_each);
  RowGroup row_group;
  const RowScaling scaling =
      leave_statistics<true>(params, row_moments(row_group, row, columns, norm.subtracts_mean));
  const float scaled_offset = norm.gain_offset * scaling.rstd;
  with_flag(has_fp32_parameters, [&](auto is_fp32) FREENORM_INLINE_LAMBDA {
    using Parameter = std::conditional_t<is_fp32, float, typename PackedRow<kAccess>::Element>;
    row.write(params.output, static_cast<const Parameter*>(norm.weight.data),
              static_cast<const Parameter*>(norm.bias.data),
              [&](float value, float weight, float bias) {
                return fmaf(value - scaling.mean, fmaf(weight, scaling.rstd, scaled_offset), bias);
              });
  });
}

// The instances of each kernel.
constexpr std::array kForPackedRows{Access::kBFloat16Chunks, Access::kFloat16Chunks,
                                    Access::kBFloat16Ragged, Access::kFloat16Ragged};
constexpr std::array kForOneSegment{Access::kElements, Access::kChunks, Access::kRagged,
                                    Access::kBFloat16Chunks, Access::kFloat16Chunks};
constexpr std::array kForSegments{Access::kElements, Access::kChunks, Access::kRagged};

bool parameters_are(DType dtype, const NormParams& norm) {
  return (norm.weight.data == nullptr || norm.weight.dtype == dtype) &&
         (norm.bias.data == nullptr || norm.bias.dtype == dtype);
}

// Whether the packed kernel takes every operand that is present.
bool is_x_alone(const StreamingNormParams& params) {
  const auto are_absent = [](const auto&... each) { return ((each.data == nullptr) && ...); };
  return are_absent(params.bias, params.residual, params.post_residual, params.sum,
                    params.normalized, params.sum_copy) &&
         (parameters_are(params.x.dtype, params.norm) ||
          parameters_are(DType::kFloat32, params.norm));
}

bool has_block_options(const StreamingNormParams& params) {
  const BranchParams& branch = params.branch;
  return branch.has_norm || branch.dropout.is_present() || branch.scale.is_present() ||
         params.branch_rows.data != nullptr || params.sample_affine ||
         params.output_copy.data != nullptr || params.skips_norm;
}

}  // namespace

cudaError_t launch_streaming_norm(const StreamingNormParams& params, cudaStream_t stream) {
  if (has_block_options(params)) {
    return launch_block_norm(params, stream);
  }
  const ConstMatrix& x = params.x;
  const Access access = access_for(x.columns, x, params.bias, params.residual, params.norm.weight,
                                   params.norm.bias, params.post_residual, params.output,
                                   params.sum, params.normalized, params.sum_copy);
  const Access typed =
      with_shared_dtype(access, x, params.residual, params.post_residual, params.output, params.sum,
                        params.normalized, params.sum_copy);

  const std::optional<ForwardGrid> packed = ForwardGrid::packed(x.rows, x.columns, access);
  if (packed && knows_dtype(typed) && is_x_alone(params)) {
    const auto kernel = find_instance<kForPackedRows>(
        typed, [&]<Access kAccess>() { return packed_streaming_norm_kernel<kAccess>; });
    const bool has_fp32_parameters = !parameters_are(x.dtype, params.norm);
    return launch_plain(kernel, grid_of(*packed, x.rows), stream, params, packed->chunks_each,
                        has_fp32_parameters);
  }
  const ForwardGrid shape = ForwardGrid::unpacked(x.rows, x.columns, access);
  const auto kernel =
      shape.chunks_each <= unpacked_chunks(access) && params.rest == nullptr
          ? find_instance<kForOneSegment>(
                is_ragged(access) ? access : typed,
                [&]<Access kAccess>() { return streaming_norm_kernel<kAccess, true>; })
          : find_instance<kForSegments>(
                access, [&]<Access kAccess>() { return streaming_norm_kernel<kAccess, false>; });
  return launch_plain(kernel, grid_of(shape, x.rows), stream, params);
}

}  // namespace freenorm::detail
