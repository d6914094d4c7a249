// A team of threads keeps a row in registers between finding its moments and writing it. A row
// that is too long for that is taken in segments, and read a second time.
#include <algorithm>
#include <bit>

#include "device/layout.h"
#include "norm/moments.h"
#include "norm/row_segment.cuh"
#include "norm/streaming_norm.h"

namespace freenorm::detail {
namespace {

constexpr int kMaxTeam = 512;
constexpr int kBlockOfSmallTeams = 128;
constexpr int kVectorWidth = 8;  // 16 bytes of a 16-bit type.

constexpr int chunks_per_thread(int width) { return width == 1 ? 8 : 4; }

// A team is threadIdx.x: a power of two up to a warp, or else whole warps that fill the block.
FREENORM_DEVICE float2 team_sums(float2 values) {
  for (int offset = min(blockDim.x, kWarpSize) / 2; offset > 0; offset /= 2) {
    values += {__shfl_xor_sync(kWholeWarp, values.x, offset),
               __shfl_xor_sync(kWholeWarp, values.y, offset)};
  }
  if (blockDim.x <= kWarpSize) {
    return values;
  }
  __shared__ float2 warp_sums[kMaxTeam / kWarpSize];
  __syncthreads();  // The previous sums have been read.
  if (threadIdx.x % kWarpSize == 0) {
    warp_sums[threadIdx.x / kWarpSize] = values;
  }
  __syncthreads();
  float2 totals{};
  for (unsigned warp = 0; warp < blockDim.x / kWarpSize; ++warp) {
    totals += warp_sums[warp];
  }
  return totals;
}

// LayerNorm measures twice. The first mean is off by a few ulp, which in a nearly constant row
// would pass for signal, so it serves only as the pivot for the second.
template <class Segment>
FREENORM_DEVICE Moments team_moments(Segment& segment, int columns, bool subtracts_mean) {
  const auto count = static_cast<float>(columns);
  const auto sums_around = [&](float pivot) {
    float2 sums{};
    segment.for_each([&](float value) {
      const float distance = value - pivot;
      sums = {sums.x + distance, fmaf(distance, distance, sums.y)};
    });
    return team_sums(sums);
  };
  const float pivot = subtracts_mean ? divide_by_count(sums_around(0).x, count) : 0;
  const float2 sums = sums_around(pivot);
  return moments_around(pivot, count, subtracts_mean ? sums.x : 0, sums.y);
}

template <int kWidth>
__global__ __launch_bounds__(kMaxTeam) void streaming_norm_kernel(
    const __grid_constant__ StreamingNormParams params) {
  using Segment = RowSegment<kWidth, chunks_per_thread(kWidth)>;
  const auto add = [](float value, float element) { return value + element; };
  const std::int64_t row = std::int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  const int columns = static_cast<int>(params.x.columns);
  const int step = blockDim.x * kWidth;
  const int span = step * chunks_per_thread(kWidth);

  const auto load = [&](int start) {
    // A team past the last row has no columns, but still joins its warp's shuffles.
    Segment segment(row, start + threadIdx.x * kWidth, step, row < params.x.rows ? columns : 0);
    segment.read(params.x, [](float, float element) { return element; });
    segment.read(params.bias, add);
    segment.read(params.residual, add);
    return segment;
  };

  int start = 0;
  Segment segment = load(start);
  Moments moments = team_moments(segment, min(columns, span), params.norm.subtracts_mean);
  while (columns - start > span) {
    start += span;
    segment = load(start);
    moments = merge(moments,
                    team_moments(segment, min(columns - start, span), params.norm.subtracts_mean));
  }
  const float row_rstd = rstd(moments, params.norm.eps);

  // Backwards: the last segment is still in registers, and those before it are freshest in cache.
  while (true) {
    segment.write(params.sum);
    segment.for_each([&](float& value) { value = (value - moments.mean) * row_rstd; });
    segment.read(params.norm.weight, [&](float value, float weight) {
      return value * (params.norm.gain_offset + weight);
    });
    segment.read(params.norm.bias, add);
    segment.read(params.post_residual, add);
    segment.write(params.output);
    if (start == 0) {
      return;
    }
    start -= span;
    segment = load(start);
  }
}

bool allows_vectors(const StreamingNormParams& params) {
  return params.x.columns % kVectorWidth == 0 && has_aligned_rows(params.x) &&
         has_aligned_rows(params.residual) && has_aligned_rows(params.post_residual) &&
         has_aligned_rows(params.output) && has_aligned_rows(params.sum) &&
         is_aligned(params.bias) && is_aligned(params.norm.weight) && is_aligned(params.norm.bias);
}

// With many rows, the fewest threads that hold one, since more loads per thread hide more latency.
// With few, the most that have work.
unsigned team_size(std::int64_t rows, std::int64_t chunks, int chunks_each) {
  constexpr std::int64_t kFewRows = 256;
  constexpr std::int64_t kMinTeam = 4;  // Keeps each access to a row at 64 bytes or more.
  const std::int64_t wanted =
      rows <= kFewRows ? chunks : ceil_div<std::int64_t>(chunks, chunks_each);
  const auto threads = static_cast<unsigned>(std::clamp<std::int64_t>(wanted, kMinTeam, kMaxTeam));
  return threads <= kWarpSize ? std::bit_ceil(threads) : round_up<unsigned>(threads, kWarpSize);
}

}  // namespace

cudaError_t launch_streaming_norm(const StreamingNormParams& params, cudaStream_t stream) {
  const int width = allows_vectors(params) ? kVectorWidth : 1;
  const unsigned team =
      team_size(params.x.rows, params.x.columns / width, chunks_per_thread(width));
  const unsigned teams = team <= kWarpSize ? kBlockOfSmallTeams / team : 1;
  const cudaLaunchConfig_t config{
      .gridDim = static_cast<unsigned>(ceil_div<std::int64_t>(params.x.rows, teams)),
      .blockDim = {team, teams},
      .dynamicSmemBytes = 0,
      .stream = stream,
      .attrs = nullptr,
      .numAttrs = 0};
  return cudaLaunchKernelEx(
      &config, width == 1 ? streaming_norm_kernel<1> : streaming_norm_kernel<kVectorWidth>, params);
}

}  // namespace freenorm::detail
