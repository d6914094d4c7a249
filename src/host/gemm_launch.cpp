// Tensor maps and kernel launches.
#include "host/gemm_launch.h"

#include <cudaTypedefs.h>

#include <array>

#include "device/layout.h"
#include "host/cuda_check.h"

namespace freenorm::detail {
namespace {

// Found at run time, so that the library loads where there is no driver.
PFN_cuTensorMapEncodeTiled_v12000 tensor_map_encoder() {
  static const auto encoder = [] {
    void* function = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                           cudaEnableDefault),
          "finding cuTensorMapEncodeTiled");
    if (function == nullptr) {
      fail(StatusCode::kCudaError, "the driver lacks cuTensorMapEncodeTiled");
    }
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
  }();
  return encoder;
}

cudaLaunchAttribute cluster_of(int size) {
  return {.id = cudaLaunchAttributeClusterDimension,
          .pad = {},
          .val = {.clusterDim = {static_cast<unsigned>(size), 1, 1}}};
}

cudaLaunchAttribute attribute_for(Residency residency) {
  if (residency == Residency::kWholeGrid) {
    return {.id = cudaLaunchAttributeCooperative, .pad = {}, .val = {.cooperative = 1}};
  }
  return {.id = cudaLaunchAttributeProgrammaticStreamSerialization,
          .pad = {},
          .val = {.programmaticStreamSerializationAllowed = 1}};
}

template <std::size_t kAttributes>
cudaLaunchConfig_t launch_config(const GemmKernel& kernel, int ctas, Stream stream,
                                 std::array<cudaLaunchAttribute, kAttributes>& attributes) {
  return {.gridDim = static_cast<unsigned>(ctas),
          .blockDim = static_cast<unsigned>(kernel.tile.threads()),
          .dynamicSmemBytes = static_cast<std::size_t>(kernel.shared_bytes),
          .stream = stream,
          .attrs = attributes.data(),
          .numAttrs = kAttributes};
}

OperandParams operand(const ConstMatrix& matrix, int lines, const TileSchedule& schedule,
                      ClusterAxis shared_along) {
  constexpr int kPeriodLines = kSwizzleBytes / kLineBytes;
  const bool is_shared = schedule.cluster_size > 1 && schedule.cluster_axis == shared_along;
  // A power of two, so that each run is a whole number of the swizzle's periods.
  int loaders = 1;
  while (is_shared && 2 * loaders <= schedule.cluster_size && lines / loaders > kPeriodLines) {
    loaders *= 2;
  }
  return {tensor_map(matrix, lines / loaders), lines / loaders, loaders, is_shared};
}

}  // namespace

CUtensorMap tensor_map(const ConstMatrix& matrix, int box_rows) {
  const std::array extents{static_cast<cuuint64_t>(matrix.columns),
                           static_cast<cuuint64_t>(matrix.rows)};
  const auto row_pitch = static_cast<cuuint64_t>(pitch(matrix));
  const std::array box{static_cast<cuuint32_t>(kLineBytes / size_of(matrix.dtype)),
                       static_cast<cuuint32_t>(box_rows)};
  const std::array<cuuint32_t, 2> element_strides{1, 1};
  // The engine only moves bits, so only the size of the type matters.
  const auto type =
      size_of(matrix.dtype) == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16 : CU_TENSOR_MAP_DATA_TYPE_UINT32;
  CUtensorMap map;
  const CUresult result = tensor_map_encoder()(
      &map, type, extents.size(), const_cast<void*>(matrix.data), extents.data(), &row_pitch,
      box.data(), element_strides.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
      CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result != CUDA_SUCCESS) {
    fail(StatusCode::kCudaError, "encoding a tensor map failed with driver error ", result);
  }
  return map;
}

GemmLauncher::GemmLauncher(const GemmKernel& kernel) : kernel_(kernel) {
  check(cudaFuncSetAttribute(kernel.function, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             kernel.shared_bytes),
        "reserving shared memory");
  check(cudaFuncSetAttribute(kernel.function, cudaFuncAttributeNonPortableClusterSizeAllowed, 1),
        "allowing large clusters");
}

int GemmLauncher::resident_clusters(int cluster_size) const {
  std::array attributes{cluster_of(cluster_size)};
  const cudaLaunchConfig_t config = launch_config(kernel_, cluster_size, nullptr, attributes);
  int clusters = 0;
  if (cudaOccupancyMaxActiveClusters(&clusters, kernel_.function, &config) != cudaSuccess) {
    cudaGetLastError();
    return 0;
  }
  return clusters;
}

void GemmLauncher::launch(const ConstMatrix& x, const ConstMatrix& weight,
                          const TileSchedule& schedule, void* epilogue_params, Residency residency,
                          Stream stream) const {
  const TileShape tile = kernel_.tile;
  const auto blocks = static_cast<int>(ceil_div<std::int64_t>(x.columns, kBlockDepth));
  const bool transposed = !is_row_major(weight);
  GemmParams params{.x = operand(x, tile.rows, schedule, ClusterAxis::kColumns),
                    .weight = operand(as_stored(weight), transposed ? kBlockDepth : tile.columns,
                                      schedule, ClusterAxis::kRows),
                    .schedule = schedule,
                    .pacing = pacing_for(tile, kernel_.steps, blocks),
                    .blocks = blocks,
                    .weight_transposed = transposed};
  std::array attributes{cluster_of(schedule.cluster_size), attribute_for(residency)};
  const cudaLaunchConfig_t config = launch_config(kernel_, schedule.ctas(), stream, attributes);
  std::array<void*, 2> arguments{&params, epilogue_params};
  check(cudaLaunchKernelExC(&config, kernel_.function, arguments.data()), "launching the GEMM");
}

}  // namespace freenorm::detail
