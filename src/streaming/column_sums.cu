// A CTA adds the parts of 32 columns: first every 32nd row in each warp, and then the warps.
// Very many rows are first added in bands, each into its own first row.
#include "device/element.cuh"
#include "device/launch.cuh"
#include "streaming/column_sums.h"

namespace freenorm::detail {
namespace {

constexpr int kWarps = 32;

struct AddPartsParams {
  ColumnSums sums[kMaxColumnSums];
  int parts;
  std::int64_t part_columns;
  int band;  // The rows in each.
};

__global__ __launch_bounds__(kWarps* kWarpSize) void add_parts_kernel(
    const __grid_constant__ AddPartsParams params) {
  const ColumnSums& sums = params.sums[blockIdx.y];
  const int column = blockIdx.x * kWarpSize + threadIdx.x;
  const bool is_inside = column < sums.totals.size;
  float* band = sums.parts + blockIdx.z * params.band * params.part_columns + column;
  const int parts = min(params.band, params.parts - static_cast<int>(blockIdx.z) * params.band);
  float total = 0;
#pragma unroll 8
  for (int part = threadIdx.y; is_inside && part < parts; part += kWarps) {
    total += band[part * params.part_columns];
  }
  __shared__ float warp_totals[kWarps][kWarpSize];
  warp_totals[threadIdx.y][threadIdx.x] = total;
  __syncthreads();  // Guards reading the warps' totals.
  if (threadIdx.y == 0 && is_inside) {
#pragma unroll
    for (int warp = 1; warp < kWarps; ++warp) {
      total += warp_totals[warp][threadIdx.x];
    }
    if (gridDim.z > 1) {
      *band = total;
      return;
    }
    with_element(sums.totals.dtype, [&]<class Element>(Element) {
      static_cast<Element*>(sums.totals.data)[column] = static_cast<Element>(total);
    });
  }
}

}  // namespace

cudaError_t launch_add_parts(std::span<const ColumnSums> sums, int parts, int part_columns,
                             cudaStream_t stream) {
  AddPartsParams params{{}, parts, part_columns, parts};
  const ColumnSums* end = std::copy_if(sums.begin(), sums.end(), params.sums,
                                       [](const ColumnSums& each) { return each.wanted(); });
  if (end == params.sums) {
    return cudaSuccess;
  }
  const auto launch = [&](unsigned bands) {
    const auto across = ceil_div<std::int64_t>(params.sums[0].totals.size, kWarpSize);
    const dim3 ctas(across, end - params.sums, bands);
    return launch_plain(add_parts_kernel, {ctas, {kWarpSize, kWarps}}, stream, params);
  };
  constexpr int kMostRowsAtOnce = 1280;
  constexpr int kFewestRowsInABand = 256;
  if (parts > kMostRowsAtOnce) {
    params.band = std::max(ceil_div(parts, kMostRowsAtOnce), kFewestRowsInABand);
    const int bands = ceil_div(parts, params.band);
    if (const cudaError_t error = launch(bands); error != cudaSuccess) {
      return error;
    }
    params.part_columns *= params.band;
    params.parts = params.band = bands;
  }
  return launch(1);
}

}  // namespace freenorm::detail
