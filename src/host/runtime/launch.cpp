// Tensor maps and kernel launches.
#include "host/runtime/launch.h"

#include <cudaTypedefs.h>

#include <algorithm>
#include <array>

#include "device/kernel_limits.h"
#include "device/layout.h"
#include "hopper/geometry.h"
#include "host/runtime/cuda_check.h"
#include "host/runtime/made_once.h"

namespace freenorm::detail {
namespace {

// The encoder is found at run time, so that the library loads where there is no driver.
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

// TMA adds only in fp32. Otherwise it moves bits, and only their number matters.
CUtensorMapDataType map_type_of(DType dtype) {
  switch (dtype) {
    case DType::kBFloat16:
    case DType::kFloat16:
      return CU_TENSOR_MAP_DATA_TYPE_UINT16;
    case DType::kFloat32:
      return CU_TENSOR_MAP_DATA_TYPE_FLOAT32;
  }
  fail(StatusCode::kInvalidArgument, "a tensor map's operand has an unknown dtype");
}

// The innermost dimension comes first, and has no pitch. A box has one line of it.
template <std::size_t kRank>
CUtensorMap encode(const void* data, DType dtype, std::array<std::int64_t, kRank> extents,
                   std::array<std::int64_t, kRank - 1> pitches,
                   std::array<int, kRank - 1> box_extents, Promotion promotion) {
  std::array<cuuint64_t, kRank> unsigned_extents{};
  std::array<cuuint64_t, kRank - 1> unsigned_pitches{};
  std::ranges::copy(extents, unsigned_extents.begin());
  std::ranges::copy(pitches, unsigned_pitches.begin());
  std::array<cuuint32_t, kRank> box{static_cast<cuuint32_t>(kLineBytes / size_of(dtype))};
  std::ranges::copy(box_extents, box.begin() + 1);
  const std::array<cuuint32_t, 5> element_strides{1, 1, 1, 1, 1};
  CUtensorMap map;
  const auto attempt = [&] {
    return tensor_map_encoder()(
        &map, map_type_of(dtype), kRank, const_cast<void*>(data), unsigned_extents.data(),
        unsigned_pitches.data(), box.data(), element_strides.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
        CU_TENSOR_MAP_SWIZZLE_128B,
        promotion == Promotion::kOneLine ? CU_TENSOR_MAP_L2_PROMOTION_L2_128B
                                         : CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
        CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  };
  CUresult result = attempt();
  if (result == CUDA_ERROR_INVALID_CONTEXT) {  // A new thread has none yet.
    check(cudaSetDevice(current_device()), "starting to use the GPU");
    result = attempt();
  }
  if (result != CUDA_SUCCESS) {
    fail(StatusCode::kCudaError, "encoding a tensor map failed with driver error ", result);
  }
  return map;
}

}  // namespace

CUtensorMap tensor_map(const ConstMatrix& matrix, int box_rows, Promotion promotion) {
  return encode<2>(matrix.data, matrix.dtype, {matrix.columns, matrix.rows}, {pitch(matrix)},
                   {box_rows}, promotion);
}

CUtensorMap tensor_map(const ConstHeads& heads, int box_rows) {
  return encode<4>(heads.data, heads.dtype,
                   {heads.head_size, heads.tokens, heads.heads, heads.batch}, pitches(heads),
                   {box_rows, 1, 1}, Promotion::kTwoLines);
}

CUtensorMap interleaved_map(const ConstMatrix& matrix, std::int64_t head_size) {
  constexpr int kPeriods = kBoxRows / kSwizzleLines;
  const std::int64_t row = pitch(matrix);
  return encode<5>(
      matrix.data, matrix.dtype, {head_size, 2, matrix.rows, kPeriods, matrix.columns / head_size},
      {kInterleavedRows * row, row, kSwizzleLines * row, head_size * size_of(matrix.dtype)},
      {2, kInterleavedRows, kPeriods, 1}, Promotion::kTwoLines);
}

Launcher::Launcher(const void* function, int threads, int shared_bytes)
    : function_(function), threads_(threads), shared_bytes_(shared_bytes) {
  if (function == nullptr) {
    fail(StatusCode::kUnsupported, "this build has no kernel for the call's dtype and sizes");
  }
  check(raise_limits(function, {.shared_bytes = kMaxSharedBytes, .allows_large_clusters = true}),
        "reserving shared memory");
}

Grid Launcher::grid(int ctas, int cluster_size, LaunchMode mode) const {
  return {static_cast<unsigned>(ctas), static_cast<unsigned>(threads_), shared_bytes_, cluster_size,
          mode};
}

int Launcher::resident_clusters(int cluster_size, Stream stream) const {
  LaunchConfig config(grid(cluster_size, cluster_size, LaunchMode::kInOrder), stream);
  int clusters = 0;
  if (cudaOccupancyMaxActiveClusters(&clusters, function_, config.get()) != cudaSuccess) {
    cudaGetLastError();
    return 0;
  }
  return clusters;
}

void Launcher::launch(int ctas, int cluster_size, void** arguments, Stream stream) const {
  LaunchConfig config(grid(ctas, cluster_size, LaunchMode::kProgrammatic), stream);
  check(cudaLaunchKernelExC(config.get(), function_, arguments), "launching a kernel");
}

}  // namespace freenorm::detail
