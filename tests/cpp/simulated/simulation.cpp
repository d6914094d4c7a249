// The linker sends the library's calls here: see --wrap in tests/cpp/CMakeLists.txt.
#include "simulation.h"

#include <cublasLt.h>
#include <cudaTypedefs.h>
#include <cuda_runtime_api.h>
#include <gtest/gtest.h>

#include <deque>
#include <span>
#include <string_view>

#include "device/layout.h"

namespace freenorm::detail {

void* Simulation::allocate(std::int64_t bytes, int misalignment) {
  constexpr std::uintptr_t kGap = 1 << 20;
  const std::uintptr_t start = next_ + misalignment;
  ends_[start] = start + bytes;
  next_ = round_up<std::uintptr_t>(start + bytes, kGap) + kGap;
  return reinterpret_cast<void*>(start);  // NOLINT(performance-no-int-to-ptr)
}

bool Simulation::owns(const void* data, std::uint64_t bytes) const {
  const auto address = reinterpret_cast<std::uintptr_t>(data);
  const auto after = ends_.upper_bound(address);
  return after != ends_.begin() && address + bytes <= std::prev(after)->second;
}

namespace {

using Layout = cublasLtMatrixLayout_t;

struct FunctionAttributes {
  std::size_t dynamic_shared_bytes = std::size_t{48} * 1024;
  bool allows_large_clusters = false;
};

Simulation& gpu() { return *Simulation::current; }

using ContextId = unsigned long long;

struct Context {
  ContextId id;
  DeviceFacts facts;
};

Context new_context(const DeviceFacts& facts) {
  static ContextId next = 0;
  return {next++, facts};
}

Context& primary_context() {
  static std::map<int, Context> all;
  return all.try_emplace(gpu().device(), new_context(gpu().facts())).first->second;
}

// A stream is the address of a pointer to its context.
Stream new_stream(Context& context) {
  static std::deque<Context*> all;
  return reinterpret_cast<Stream>(&all.emplace_back(&context));
}

Context& context_of(Stream stream) {
  return stream == nullptr ? primary_context() : **reinterpret_cast<Context**>(stream);
}

// The runtime makes a context current when it first needs one. The driver's functions never do.
thread_local bool has_context = false;

CUresult get_stream_context(CUstream stream, CUcontext* context) {
  EXPECT_NE(stream, nullptr) << "asking the default stream spoils another stream's capture";
  ++gpu().context_queries;
  *context = reinterpret_cast<CUcontext>(&context_of(stream));
  return CUDA_SUCCESS;
}

CUresult get_context_id(CUcontext context, ContextId* id) {
  *id = context == nullptr ? primary_context().id : reinterpret_cast<Context*>(context)->id;
  return context != nullptr || has_context ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT;
}

FunctionAttributes& attributes_of(const void* function) {
  static std::map<std::pair<ContextId, const void*>, FunctionAttributes> all;
  return all[{primary_context().id, function}];
}

void take_attribute(const cudaLaunchAttribute& attribute, const cudaLaunchConfig_t& config,
                    const void* function, SimulatedLaunch& launch) {
  EXPECT_NE(attribute.id, cudaLaunchAttributeCooperative) << "it would wait for the whole GPU";
  EXPECT_GE(gpu().facts().major, 9) << "for a cluster, or a dependent launch";
  if (attribute.id == cudaLaunchAttributeClusterDimension) {
    const auto size = static_cast<int>(attribute.val.clusterDim.x);
    EXPECT_EQ(config.gridDim.x % size, 0);
    EXPECT_LE(size, attributes_of(function).allows_large_clusters ? kMaxClusterSize
                                                                  : kPortableClusterSize);
    launch.cluster_size = size;
  } else {
    EXPECT_EQ(attribute.id, cudaLaunchAttributeProgrammaticStreamSerialization);
    launch.is_programmatic = true;
  }
}

CUresult encode_tiled(CUtensorMap* /*map*/, CUtensorMapDataType type, cuuint32_t rank, void* data,
                      const cuuint64_t* extents, const cuuint64_t* pitches, const cuuint32_t* box,
                      const cuuint32_t* /*element_strides*/, CUtensorMapInterleave,
                      CUtensorMapSwizzle, CUtensorMapL2promotion, CUtensorMapFloatOOBfill) {
  const unsigned element = type == CU_TENSOR_MAP_DATA_TYPE_FLOAT32 ? 4 : 2;
  if (!has_context) {
    return CUDA_ERROR_INVALID_CONTEXT;
  }
  EXPECT_TRUE(gpu().facts().is_hopper());
  EXPECT_TRUE(is_aligned(data, 16));
  EXPECT_TRUE(box[0] * element % 16 == 0 && box[0] * element <= 128);
  for (unsigned i = 0; i < rank; ++i) {
    EXPECT_TRUE(1 <= extents[i] && extents[i] <= cuuint64_t{1} << 32) << extents[i];
    EXPECT_TRUE(1 <= box[i] && box[i] <= 256) << box[i];
  }
  for (const cuuint64_t pitch : std::span(pitches, rank - 1)) {
    EXPECT_TRUE(pitch % 16 == 0 && pitch < cuuint64_t{1} << 40) << pitch;
  }
  // Attention's maps overlap themselves, and reach further than their kernels do.
  const cuuint64_t last_row = rank == 2 ? (extents[1] - 1) * pitches[0] : 0;
  EXPECT_TRUE(gpu().owns(data, last_row + extents[0] * element)) << "the memory of a tensor map";
  return CUDA_SUCCESS;
}

template <class Value>
Value attribute_of(Layout layout, cublasLtMatrixLayoutAttribute_t which) {
  Value value{};
  std::size_t written = 0;
  EXPECT_EQ(cublasLtMatrixLayoutGetAttribute(layout, which, &value, sizeof value, &written),
            CUBLAS_STATUS_SUCCESS);
  return value;
}

void check_matrix(const void* data, Layout layout) {
  const auto rows = attribute_of<std::uint64_t>(layout, CUBLASLT_MATRIX_LAYOUT_ROWS);
  const auto columns = attribute_of<std::uint64_t>(layout, CUBLASLT_MATRIX_LAYOUT_COLS);
  const auto leading = attribute_of<std::uint64_t>(layout, CUBLASLT_MATRIX_LAYOUT_LD);
  const auto type = attribute_of<std::uint32_t>(layout, CUBLASLT_MATRIX_LAYOUT_TYPE);
  EXPECT_TRUE(1 <= rows && rows <= leading && leading <= INT32_MAX) << rows << ", " << leading;
  EXPECT_TRUE(1 <= columns && columns <= INT32_MAX) << columns;
  const unsigned element = type == CUDA_R_32F ? 4 : 2;
  EXPECT_TRUE(columns == 1 || leading * element <= INT32_MAX) << "cuBLASLt 13.0 would fault";
  EXPECT_TRUE(gpu().owns(data, ((columns - 1) * leading + rows) * element))
      << "the memory of a GEMM's operand";
}

void check_split(cublasLtMatmulDesc_t operation, Layout b, const cublasLtMatmulAlgo_t* algorithm) {
  std::int32_t transposes = 0;
  std::uint32_t splits = 0;
  std::size_t written = 0;
  cublasLtMatmulDescGetAttribute(operation, CUBLASLT_MATMUL_DESC_TRANSB, &transposes,
                                 sizeof transposes, &written);
  cublasLtMatmulAlgoConfigGetAttribute(algorithm, CUBLASLT_ALGO_CONFIG_SPLITK_NUM, &splits,
                                       sizeof splits, &written);
  const auto k = attribute_of<std::uint64_t>(
      b, transposes == CUBLAS_OP_N ? CUBLASLT_MATRIX_LAYOUT_ROWS : CUBLASLT_MATRIX_LAYOUT_COLS);
  ASSERT_GT(splits, 0);
  EXPECT_FALSE(k / 64 % splits == 0 && 0 < k % 64 && k % 64 < splits)
      << "cuBLASLt 13.0 would drop the last terms of " << k;
}

}  // namespace

void Simulation::reset_device() const { primary_context() = new_context(facts()); }

Stream Simulation::green_stream(const DeviceFacts& share) {
  static std::deque<Context> all;
  return new_stream(all.emplace_back(new_context(share)));
}

Stream Simulation::sibling_of(Stream stream) { return new_stream(context_of(stream)); }

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming): the linker's names.
extern "C" {

cudaError_t __wrap_cudaGetDevice(int* device) {
  *device = gpu().device();
  return cudaSuccess;
}

cudaError_t __wrap_cudaSetDevice(int device) {
  EXPECT_EQ(device, gpu().device());
  has_context = true;
  return cudaSuccess;
}

// These are the whole device's, even in a green context.
cudaError_t __wrap_cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int device) {
  const DeviceFacts& facts = kSimulatedGpus.at(device).facts;
  const std::map<cudaDeviceAttr, int> values{
      {cudaDevAttrComputeCapabilityMajor, facts.major},
      {cudaDevAttrMultiProcessorCount, facts.sm_count},
      {cudaDevAttrMaxSharedMemoryPerBlockOptin, facts.shared_bytes},
      {cudaDevAttrClockRate, facts.hardware.clock_khz},
      {cudaDevAttrMemoryClockRate, facts.hardware.memory_clock_khz},
      {cudaDevAttrGlobalMemoryBusWidth, facts.hardware.memory_bus_bits},
      {cudaDevAttrL2CacheSize, facts.hardware.l2_bytes}};
  *value = values.at(which);
  return cudaSuccess;
}

cudaError_t __wrap_cudaFuncSetAttribute(const void* function, cudaFuncAttribute which, int value) {
  has_context = true;
  ++gpu().attributes_set;
  if (which == cudaFuncAttributeMaxDynamicSharedMemorySize) {
    EXPECT_LE(value, gpu().facts().shared_bytes);
    attributes_of(function).dynamic_shared_bytes = value;
  } else {
    EXPECT_EQ(which, cudaFuncAttributeNonPortableClusterSizeAllowed);
    attributes_of(function).allows_large_clusters = value != 0;
  }
  return cudaSuccess;
}

cudaError_t __wrap_cudaOccupancyMaxActiveClusters(int* clusters, const void* /*function*/,
                                                  const cudaLaunchConfig_t* config) {
  ++gpu().occupancy_queries;
  const unsigned size = config->numAttrs > 0 ? config->attrs[0].val.clusterDim.x : 1;
  *clusters = context_of(config->stream).facts.resident_clusters.at(size);
  return cudaSuccess;
}

cudaError_t __wrap_cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* function,
                                       void** /*arguments*/) {
  const auto [across, down, deep] = config->gridDim;
  EXPECT_TRUE(1 <= across && across <= INT32_MAX) << across;
  EXPECT_TRUE(1 <= down && down <= UINT16_MAX && 1 <= deep && deep <= UINT16_MAX) << down;
  const unsigned threads = config->blockDim.x * config->blockDim.y * config->blockDim.z;
  EXPECT_TRUE(1 <= threads && threads <= 1024) << threads;
  EXPECT_LE(config->dynamicSmemBytes, attributes_of(function).dynamic_shared_bytes);
  EXPECT_EQ(config->stream, gpu().site.stream);
  SimulatedLaunch& launch = gpu().kernels.emplace_back(
      SimulatedLaunch{std::int64_t{across} * down * deep,
                      2 * static_cast<int>(config->dynamicSmemBytes) > gpu().facts().shared_bytes});
  for (const cudaLaunchAttribute& attribute : std::span(config->attrs, config->numAttrs)) {
    take_attribute(attribute, *config, function, launch);
  }
  ++gpu().launches;
  return cudaSuccess;
}

cudaError_t __wrap_cudaMemsetAsync(void* data, int /*value*/, std::size_t bytes,
                                   cudaStream_t stream) {
  EXPECT_EQ(stream, gpu().site.stream);
  EXPECT_TRUE(gpu().owns(data, bytes)) << "the memory to clear";
  return cudaSuccess;
}

cudaError_t __wrap_cudaMemset2DAsync(void* data, std::size_t pitch, int value, std::size_t width,
                                     std::size_t height, cudaStream_t stream) {
  return __wrap_cudaMemsetAsync(data, value, (height - 1) * pitch + width, stream);
}

cudaError_t __wrap_cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  has_context = true;
  *status = cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t __wrap_cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* /*mode*/) {
  return cudaSuccess;
}

cudaError_t __wrap_cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                                    unsigned long long,
                                                    cudaDriverEntryPointQueryResult*) {
  if (std::string_view(name) == "cuStreamGetCtx") {
    *function = reinterpret_cast<void*>(PFN_cuStreamGetCtx_v9020{get_stream_context});
    return cudaSuccess;
  }
  if (std::string_view(name) == "cuCtxGetId") {
    *function = reinterpret_cast<void*>(PFN_cuCtxGetId_v12000{get_context_id});
    return cudaSuccess;
  }
  EXPECT_STREQ(name, "cuTensorMapEncodeTiled");
  *function = reinterpret_cast<void*>(PFN_cuTensorMapEncodeTiled_v12000{encode_tiled});
  return cudaSuccess;
}

cublasStatus_t __wrap_cublasLtCreate(cublasLtHandle_t* handle) {
  *handle = reinterpret_cast<cublasLtHandle_t>(&primary_context());  // Any unique address.
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t __wrap_cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, cublasLtMatmulDesc_t, Layout,
                                                     Layout, Layout, Layout,
                                                     cublasLtMatmulPreference_t, int /*wanted*/,
                                                     cublasLtMatmulHeuristicResult_t* best,
                                                     int* found) {
  ++gpu().heuristics_asked;
  *found = 1;
  const std::int32_t splits = 16;
  return cublasLtMatmulAlgoConfigSetAttribute(&best->algo, CUBLASLT_ALGO_CONFIG_SPLITK_NUM, &splits,
                                              sizeof splits);
}

cublasStatus_t __wrap_cublasLtMatmulAlgoCheck(cublasLtHandle_t, cublasLtMatmulDesc_t, Layout,
                                              Layout, Layout, Layout, const cublasLtMatmulAlgo_t*,
                                              cublasLtMatmulHeuristicResult_t*) {
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t __wrap_cublasLtMatmul(cublasLtHandle_t, cublasLtMatmulDesc_t operation,
                                     const void* /*alpha*/, const void* a, Layout a_layout,
                                     const void* b, Layout b_layout, const void* /*beta*/,
                                     const void* c, Layout c_layout, void* d, Layout d_layout,
                                     const cublasLtMatmulAlgo_t* algorithm, void* scratch,
                                     std::size_t scratch_bytes, cudaStream_t stream) {
  EXPECT_EQ(stream, gpu().site.stream);
  EXPECT_TRUE(has_context);
  check_matrix(a, a_layout);
  check_matrix(b, b_layout);
  check_matrix(c, c_layout);
  check_matrix(d, d_layout);
  check_split(operation, b_layout, algorithm);
  EXPECT_TRUE(is_aligned(scratch, 256) && gpu().owns(scratch, scratch_bytes));
  std::int32_t target = -1;
  std::size_t written = 0;
  cublasLtMatmulDescGetAttribute(operation, CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET, &target,
                                 sizeof target, &written);
  gpu().cublas_sm_targets.push_back(target);
  ++gpu().launches;
  return CUBLAS_STATUS_SUCCESS;
}

}  // extern "C"
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)

}  // namespace freenorm::detail
