// Each thread takes eight elements of one row.
#include <algorithm>
#include <bit>

#include "device/activation.h"
#include "device/launch.cuh"
#include "device/layout.h"
#include "streaming/row_segment.cuh"
#include "streaming/unfused_epilogue.h"

namespace freenorm::detail {
namespace {

constexpr unsigned kCtaThreads = 256;
constexpr int kThreadElements = 8;

template <Access kAccess>
__global__ __launch_bounds__(kCtaThreads) void unfused_epilogue_kernel(
    const __grid_constant__ UnfusedEpilogueParams params, unsigned ctas_across) {
  // The CTAs run in reverse, because the product's last rows are still in L2.
  const unsigned cta = gridDim.x - 1 - blockIdx.x;
  const std::int64_t row = std::int64_t{cta / ctas_across} * blockDim.y + threadIdx.y;
  const int first_column = cta % ctas_across * blockDim.x * kThreadElements;
  constexpr int kWidth = width_of(kAccess);
  RowSegment<kAccess, kThreadElements> segment(
      row, first_column + threadIdx.x * kWidth, blockDim.x * kWidth,
      row < params.output.rows ? static_cast<int>(params.output.columns) : 0);
  segment.read(params.product, Replace{});
  if (params.rest != nullptr && row < params.output.rows) {
    const RowScaling rest = params.rest[row];
    segment.read(params.terms.sum,
                 [&](float value, float sum) { return fmaf(-rest.mean, sum, value) * rest.rstd; });
  }
  segment.read(params.terms.scale,
               [&](float value, float scale) { return value * (params.scale_offset + scale); });
  segment.read(params.terms.offset, Add{});
  segment.write(params.preactivation);
  with_activation(params.activation, [&](auto activate) {
    segment.for_each([&](float& value) { value = activate(value); });
  });
  segment.read(params.factor, Multiply{});
  segment.read(params.residual, Add{});
  segment.write(params.output);
}

}  // namespace

cudaError_t launch_unfused_epilogue(const UnfusedEpilogueParams& params, cudaStream_t stream) {
  const Matrix& output = params.output;
  const bool in_chunks =
      allows_chunks(output.columns, output, params.product, params.preactivation, params.terms.sum,
                    params.terms.scale, params.terms.offset, params.factor, params.residual);
  const auto threads =
      static_cast<unsigned>(ceil_div<std::int64_t>(output.columns, kThreadElements));
  const unsigned across = std::min(std::bit_ceil(threads), kCtaThreads);
  const unsigned ctas_across = ceil_div(threads, across);
  const auto ctas_down =
      static_cast<unsigned>(ceil_div<std::int64_t>(output.rows, kCtaThreads / across));
  return launch_plain(in_chunks ? unfused_epilogue_kernel<Access::kChunks>
                                : unfused_epilogue_kernel<Access::kElements>,
                      {ctas_across * ctas_down, {across, kCtaThreads / across}}, stream, params,
                      ctas_across);
}

}  // namespace freenorm::detail
