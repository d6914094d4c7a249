// A CTA adds the parts of 32 columns: first every 32nd row in each warp, and then the warps.
#include "device/element.cuh"
#include "device/launch.cuh"
#include "streaming/column_sums.h"

namespace freenorm::detail {
namespace {

constexpr int kWarps = 32;

struct AddPartsParams {
  ColumnSums sums[kMaxColumnSums];
  int parts;
  int part_columns;
};

__global__ __launch_bounds__(kWarps* kWarpSize) void add_parts_kernel(
    const __grid_constant__ AddPartsParams params) {
  const ColumnSums& sums = params.sums[blockIdx.y];
  const int column = blockIdx.x * kWarpSize + threadIdx.x;
  const bool is_inside = column < sums.totals.size;
  float total = 0;
#pragma unroll 8
  for (int part = threadIdx.y; is_inside && part < params.parts; part += kWarps) {
    total += sums.parts[std::int64_t{part} * params.part_columns + column];
  }
  __shared__ float warp_totals[kWarps][kWarpSize];
  warp_totals[threadIdx.y][threadIdx.x] = total;
  __syncthreads();  // Guards reading the warps' totals.
  if (threadIdx.y == 0 && is_inside) {
#pragma unroll
    for (int warp = 1; warp < kWarps; ++warp) {
      total += warp_totals[warp][threadIdx.x];
    }
    with_element(sums.totals.dtype, [&]<class Element>(Element) {
      static_cast<Element*>(sums.totals.data)[column] = static_cast<Element>(total);
    });
  }
}

}  // namespace

cudaError_t launch_add_parts(std::span<const ColumnSums> sums, int parts, int part_columns,
                             cudaStream_t stream) {
  AddPartsParams params{{}, parts, part_columns};
  const ColumnSums* end = std::copy_if(sums.begin(), sums.end(), params.sums,
                                       [](const ColumnSums& each) { return each.wanted(); });
  if (end == params.sums) {
    return cudaSuccess;
  }
  const auto ctas = ceil_div<std::int64_t>(params.sums[0].totals.size, kWarpSize);
  return launch_plain(add_parts_kernel,
                      {{static_cast<unsigned>(ctas), static_cast<unsigned>(end - params.sums)},
                       {kWarpSize, kWarps}},
                      stream, params);
}

}  // namespace freenorm::detail
