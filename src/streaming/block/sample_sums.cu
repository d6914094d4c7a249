// A CTA adds the slots of one sample for a tile of columns: first in each warp, and then the warps.
#include "device/chunk.cuh"
#include "device/launch.cuh"
#include "streaming/block/sample_sums.h"

namespace freenorm::detail {
namespace {

constexpr int kMostWarps = 16;
constexpr int kTileColumns = kWarpSize * kChunkElements;

struct AddSlotsParams {
  ParameterSums sums[ParameterSums::kMostPerSample];
  SlotLayout slots;
  unsigned tiles;  // Across a row. It is at least 1.
};

class TileAdder {
 public:
  FREENORM_DEVICE TileAdder(const SlotLayout& slots, const float* parts, int sample)
      : slots_(slots), parts_(parts), sample_(sample) {}

  // All the CTA's threads call this. Each calls `function(column, total)` for some of the columns.
  template <class Function>
  FREENORM_DEVICE void for_each_total(int first_column, Function function) const {
    extern __shared__ __align__(16) float warp_totals[][kTileColumns];
    WideChunk own = {};
    add_own_slots(first_column + threadIdx.x * kChunkElements, own);
    write_chunk(&warp_totals[threadIdx.y][threadIdx.x * kChunkElements], own);
    __syncthreads();  // Guards reading the warps' totals.
    const int width = min(kTileColumns, slots_.columns - first_column);
    for (int i = threadIdx.y * kWarpSize + threadIdx.x; i < width; i += blockDim.y * kWarpSize) {
      float total = 0;
      for (unsigned warp = 0; warp < blockDim.y; ++warp) {
        total += warp_totals[warp][i];
      }
      function(first_column + i, total);
    }
    __syncthreads();  // Guards overwriting them.
  }

 private:
  // The padding of a slot holds anything, and its totals are never used.
  FREENORM_DEVICE void add_own_slots(int column, WideChunk& totals) const {
    const unsigned end = column < slots_.columns ? slots_.strips.end_slot(sample_) : 0;
    const std::int64_t pitch = slots_.pitch;
#pragma unroll 4
    for (unsigned slot = slots_.strips.first_slot(sample_) + threadIdx.y; slot < end;
         slot += blockDim.y) {
      WideChunk values;
      read_chunk(parts_ + slot * pitch + column, values);
      for_each_element([&](int i) { totals[i] += values[i]; });
    }
  }

  const SlotLayout& slots_;
  const float* parts_;
  int sample_;
};

// Returns the sum over the CTA to its first thread.
FREENORM_DEVICE float cta_sum(float value) {
  __shared__ float warp_sums[kMostWarps];
#pragma unroll
  for (int offset = 1; offset < kWarpSize; offset *= 2) {
    value += __shfl_xor_sync(kWholeWarp, value, offset);
  }
  if (threadIdx.x == 0) {
    warp_sums[threadIdx.y] = value;
  }
  __syncthreads();  // Guards reading the warps' sums.
  for (unsigned warp = 1; warp < blockDim.y; ++warp) {
    value += warp_sums[warp];
  }
  return value;
}

__global__ __launch_bounds__(kMostWarps* kWarpSize) void add_slots_kernel(
    const __grid_constant__ AddSlotsParams params) {
  const ParameterSums& sums = params.sums[blockIdx.y];
  const Matrix& totals = sums.totals;
  const int sample = blockIdx.x / params.tiles;
  const int tile = blockIdx.x % params.tiles;
  const TileAdder adder(params.slots, sums.parts, sample);
  const auto store = [&](int column, float total) {
    with_element(totals.dtype, [&]<class Element>(Element) {
      static_cast<Element*>(totals.data)[sample * totals.row_stride + column] =
          static_cast<Element>(total);
    });
  };
  if (totals.columns == params.slots.columns) {
    adder.for_each_total(tile * kTileColumns, store);
  } else if (tile == 0) {  // The sample's first CTA adds all its columns together.
    float own = 0;
    for (int first = 0; first < params.slots.columns; first += kTileColumns) {
      adder.for_each_total(first, [&](int, float total) { own += total; });
    }
    const float total = cta_sum(own);
    if (threadIdx.x == 0 && threadIdx.y == 0) {
      store(0, total);
    }
  }
}

}  // namespace

cudaError_t launch_add_slots(std::span<const ParameterSums> sums, ParameterSums::Kind kind,
                             const SlotLayout& slots, cudaStream_t stream) {
  AddSlotsParams params{{}, slots, std::max(ceil_div<unsigned>(slots.columns, kTileColumns), 1U)};
  const ParameterSums* end =
      std::copy_if(sums.begin(), sums.end(), params.sums,
                   [&](const ParameterSums& each) { return each.kind == kind; });
  if (end == params.sums) {
    return cudaSuccess;
  }
  const RowStrips& strips = slots.strips;
  constexpr int kSlotsForAWarp = 4;
  const int warps =
      std::min(strips.sample_rows / strips.strip_rows / kSlotsForAWarp + 1, kMostWarps);
  const dim3 ctas(params.sums[0].totals.rows * params.tiles, end - params.sums);
  const int shared_bytes = warps * kTileColumns * int{sizeof(float)};
  return launch_plain(add_slots_kernel, {ctas, dim3(kWarpSize, warps), shared_bytes}, stream,
                      params);
}

}  // namespace freenorm::detail
