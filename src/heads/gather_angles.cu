// A CTA takes a block of 16 rows, and each of its threads writes one entry.
#include <cuda/std/limits>

#include "device/launch.cuh"
#include "heads/gather_angles.h"
#include "warp/fragment.cuh"

namespace freenorm::detail {
namespace {

__global__ void gather_angles_kernel(const __grid_constant__ GatherAnglesParams params) {
  cudaGridDependencySynchronize();
  cudaTriggerProgrammaticLaunchCompletion();
  const RopeTables& tables = params.tables;
  const int position = tables.row_for(blockIdx.x * kWarpRows + fragment_row(threadIdx.y));
  float2 angles[kLaneAngles];
  with_element(tables.cos.dtype, [&]<class Element>(Element) {
#pragma unroll
    for (int i = 0; i < kLaneAngles; ++i) {
      const int column = angle_column(params.layout, threadIdx.z, quad_lane(), i);
      const auto entry_of = [&](const ConstMatrix& table, float if_unrotated) {
        const auto* data = static_cast<const Element*>(table.data);
        return column < 0     ? if_unrotated
               : position < 0 ? cuda::std::numeric_limits<float>::quiet_NaN()
                              : static_cast<float>(data[position * table.row_stride + column]);
      };
      angles[i] = {entry_of(tables.cos, 1), entry_of(tables.sin, 0)};
    }
  });
  const std::size_t unit = std::size_t{blockIdx.x} * blockDim.z + threadIdx.z;
  static_cast<uint4*>(
      params.angles)[unit * kUnitAngleEntries + threadIdx.y * kWarpSize + lane_index()] = {
      pack<Float16>(angles[0]), pack<Float16>(angles[1]), pack<Float16>(angles[2]),
      pack<Float16>(angles[3])};
}

}  // namespace

cudaError_t launch_gather_angles(const GatherAnglesParams& params, cudaStream_t stream) {
  const Grid grid{
      .ctas = static_cast<unsigned>(params.blocks),
      .threads = {kWarpSize, kHalves, static_cast<unsigned>(rotary_units(params.layout))},
      .mode = LaunchMode::kProgrammatic};
  return launch_plain(gather_angles_kernel, grid, stream, params);
}

}  // namespace freenorm::detail
