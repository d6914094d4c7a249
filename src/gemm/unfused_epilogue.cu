// Each thread takes eight elements of one row.
#include <algorithm>
#include <bit>

#include "device/activation.h"
#include "device/layout.h"
#include "gemm/unfused_epilogue.h"
#include "norm/row_segment.cuh"

namespace freenorm::detail {
namespace {

constexpr unsigned kBlock = 256;
constexpr int kThreadElements = 8;

template <int kWidth>
__global__ __launch_bounds__(kBlock) void unfused_epilogue_kernel(
    const __grid_constant__ UnfusedEpilogueParams params, unsigned blocks_across) {
  const std::int64_t row = std::int64_t{blockIdx.x / blocks_across} * blockDim.y + threadIdx.y;
  const int first_column = blockIdx.x % blocks_across * blockDim.x * kThreadElements;
  RowSegment<kWidth, kThreadElements / kWidth> segment(
      row, first_column + threadIdx.x * kWidth, blockDim.x * kWidth,
      row < params.output.rows ? static_cast<int>(params.output.columns) : 0);
  segment.read(params.product, [](float, float product) { return product; });
  segment.read(params.scale, [](float value, float scale) { return value * scale; });
  segment.read(params.offset, [](float value, float offset) { return value + offset; });
  with_activation(params.activation, [&](auto activate) {
    segment.for_each([&](float& value) { value = activate(value); });
  });
  segment.write(params.output);
}

}  // namespace

cudaError_t launch_unfused_epilogue(const UnfusedEpilogueParams& params, cudaStream_t stream) {
  const Matrix& output = params.output;
  const bool allows_vectors = output.columns % kThreadElements == 0 && has_aligned_rows(output) &&
                              has_aligned_rows(params.product) && is_aligned(params.scale) &&
                              is_aligned(params.offset);
  const auto threads =
      static_cast<unsigned>(ceil_div<std::int64_t>(output.columns, kThreadElements));
  const unsigned across = std::min(std::bit_ceil(threads), kBlock);
  const unsigned blocks_across = ceil_div(threads, across);
  const cudaLaunchConfig_t config{
      .gridDim = blocks_across *
                 static_cast<unsigned>(ceil_div<std::int64_t>(output.rows, kBlock / across)),
      .blockDim = {across, kBlock / across},
      .dynamicSmemBytes = 0,
      .stream = stream,
      .attrs = nullptr,
      .numAttrs = 0};
  return cudaLaunchKernelEx(
      &config,
      allows_vectors ? unfused_epilogue_kernel<kThreadElements> : unfused_epilogue_kernel<1>,
      params, blocks_across);
}

}  // namespace freenorm::detail
