// A row group keeps a row in registers between finding its moments and writing it. A row that is
// too long for that is taken in segments, and read a second time.
#include "device/launch.cuh"
#include "device/layout.h"
#include "norm/pivoted_sums.h"
#include "norm/split_norm.h"
#include "streaming/row_group.cuh"
#include "streaming/row_segment.cuh"
#include "streaming/streaming_norm.h"

namespace freenorm::detail {
namespace {

// Row groups of up to a warp share a CTA of this many threads. A larger one is a CTA by itself.
constexpr int kCtaThreadsForSmallGroups = 128;

constexpr int chunks_per_thread(int width) { return width == 1 ? 8 : 4; }

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 1200
constexpr int kMostCtasPerSm = 1;  // Two CTAs would spill.
#else
constexpr int kMostCtasPerSm = 2;
#endif

// To keep DRAM busy, an SM needs the loads of two of the largest row groups in flight. Their
// registers leave no room for a loop over segments, for a SplitNorm, or for branches on the dtypes
// of chunks.
constexpr int ctas_per_sm(Access access, bool is_one_segment) {
  return is_one_segment && access != Access::kChunks ? kMostCtasPerSm : 1;
}

// A row with a large mean is measured again around that mean, which is off by a few ulp and so
// serves only as a pivot. Any other row gets a pivot of zero, and the same bits whatever its
// neighbours are.
template <class Segment>
FREENORM_DEVICE Moments row_moments(RowGroup& row_group, Segment& segment, int columns,
                                    bool subtracts_mean) {
  const auto count = static_cast<float>(columns);
  const auto sums_around = [&](float pivot) {
    Sums own;
    segment.for_each([&](float value) { own.add(value - pivot); });
    return row_group.sums(Floats<2>{own.values, own.squares}, [] { __syncthreads(); });
  };
  Floats<2> sums = sums_around(0);
  const float pivot = subtracts_mean ? pivot_for({sums[0], sums[1]}, count) : 0;
  if (__any_sync(kWholeWarp, pivot != 0)) {  // A row group's threads all have the same bits.
    sums = sums_around(pivot);
  }
  return moments_around(pivot, count, subtracts_mean ? sums[0] : 0, sums[1]);
}

template <Access kAccess, bool kIsOneSegment>
__global__ __launch_bounds__(
    kMaxThreadsPerRow,
    ctas_per_sm(kAccess,
                kIsOneSegment)) void streaming_norm_kernel(const __grid_constant__
                                                               StreamingNormParams params) {
  constexpr int kWidth = width_of(kAccess);
  using Segment = RowSegment<kAccess, kWidth * chunks_per_thread(kWidth)>;
  const std::int64_t row = std::int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  const int columns = static_cast<int>(params.x.columns);
  const int chunk_stride = blockDim.x * kWidth;
  const int span = chunk_stride * chunks_per_thread(kWidth);

  const auto load = [&](int start) {
    // A row group past the last row has no columns, but still joins its warp's shuffles.
    Segment segment(row, start + threadIdx.x * kWidth, chunk_stride,
                    row < params.x.rows ? columns : 0);
    segment.read(params.x, Replace{});
    segment.read(params.bias, Add{});
    segment.read(params.residual, Add{});
    return segment;
  };

  RowGroup row_group;
  int start = 0;
  Segment segment = load(start);
  Moments moments = row_moments(row_group, segment, min(columns, span), params.norm.subtracts_mean);
  while (!kIsOneSegment && columns - start > span) {
    start += span;
    segment = load(start);
    moments = merge(moments, row_moments(row_group, segment, min(columns - start, span),
                                         params.norm.subtracts_mean));
  }
  RowScaling scaling{moments.mean, rstd(moments, params.norm.eps)};
  const bool writes_statistics = threadIdx.x == 0 && row < params.x.rows;
  if (writes_statistics) {
    if (params.mean != nullptr) {
      params.mean[row] = scaling.mean;
    }
    if (params.rstd != nullptr) {
      params.rstd[row] = scaling.rstd;
    }
  }
  if (!kIsOneSegment && params.rest != nullptr) {
    const SplitNorm parts = split_norm(moments, params.norm.eps);
    scaling = parts.coarse;
    if (writes_statistics) {
      params.rest[row] = parts.rest;
    }
  }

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

bool allows_chunks(const StreamingNormParams& params) {
  return detail::allows_chunks(params.x.columns, params.x, params.bias, params.residual,
                               params.norm.weight, params.norm.bias, params.post_residual,
                               params.output, params.sum, params.normalized, params.sum_copy);
}

// The size of a row group. With many rows, it is the fewest threads that hold a row, since more
// loads per thread hide more latency. With few rows, it is the most threads that have work.
unsigned threads_per_row_for(std::int64_t rows, std::int64_t chunks, int chunks_each) {
  constexpr std::int64_t kFewRows = 256;
  return row_group_size(rows <= kFewRows ? chunks : ceil_div<std::int64_t>(chunks, chunks_each));
}

}  // namespace

cudaError_t launch_streaming_norm(const StreamingNormParams& params, cudaStream_t stream) {
  const Access access =
      access_for(allows_chunks(params), params.x, params.residual, params.post_residual,
                 params.output, params.sum, params.normalized, params.sum_copy);
  const int width = width_of(access);
  const unsigned threads_per_row =
      threads_per_row_for(params.x.rows, params.x.columns / width, chunks_per_thread(width));
  const unsigned row_groups =
      threads_per_row <= kWarpSize ? kCtaThreadsForSmallGroups / threads_per_row : 1;
  const auto ctas = static_cast<unsigned>(ceil_div<std::int64_t>(params.x.rows, row_groups));
  const bool is_one_segment =
      params.rest == nullptr &&
      params.x.columns <= threads_per_row * width * chunks_per_thread(width);
  return with_access(access, [&](auto constant) {
    return launch_plain(is_one_segment ? streaming_norm_kernel<constant.value, true>
                                       : streaming_norm_kernel<constant.value, false>,
                        {ctas, {threads_per_row, row_groups}}, stream, params);
  });
}

}  // namespace freenorm::detail
