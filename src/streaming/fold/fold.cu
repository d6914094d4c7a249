// A CTA folds all of K for a few outputs. For fp16, it first finds their peak magnitudes.
#include <algorithm>

#include "device/built_dtypes.h"
#include "device/chunk.cuh"
#include "device/launch.cuh"
#include "device/layout.h"
#include "device/linear_table.h"
#include "norm/column_terms.h"
#include "norm/held_part.h"
#include "streaming/fold/fold.h"

namespace freenorm::detail {
namespace {

constexpr int kMaxWarps = 16;
constexpr int kBatch = 4;  // Chunks that a thread keeps in flight.

struct FoldParams {
  FoldTask tasks[kMaxLinears];
  NormParams norm;
};

// The totals of one output's folded weights.
struct Totals {
  float sum;
  float offset;  // The product with the norm's bias.
};

// Only fp16 has peaks, and a build may leave fp16 out.
[[maybe_unused]] FREENORM_DEVICE float combined(float peak, float other) {
  return fmaxf(peak, other);
}

FREENORM_DEVICE Totals combined(Totals a, Totals b) { return {a.sum + b.sum, a.offset + b.offset}; }

// A chunk runs along K in one output or, if the weight is transposed, across eight outputs.
template <bool kTransposed>
struct Geometry {
  static constexpr int kThreadOutputs = kTransposed ? kChunkElements : 1;
  static constexpr int kThreadK = kChunkElements / kThreadOutputs;
  static constexpr int kLanesAcross = kTransposed ? 4 : 1;  // Makes an access 64 bytes or more.
  static constexpr int kCtaOutputs = kLanesAcross * kThreadOutputs;
};

template <class Element, bool kTransposed>
class Folder : Geometry<kTransposed> {
  using Geometry<kTransposed>::kThreadOutputs, Geometry<kTransposed>::kThreadK,
      Geometry<kTransposed>::kLanesAcross, Geometry<kTransposed>::kCtaOutputs;
  static constexpr bool kScales = std::is_same_v<Element, Float16>;
  static constexpr float kLeastNormal = kScales ? 0x1p-14F : 0x1p-126F;

 public:
  FREENORM_DEVICE Folder(const FoldTask& task, const NormParams& norm)
      : task_(task),
        norm_(norm),
        output_(blockIdx.x * kCtaOutputs + threadIdx.x % kLanesAcross * kThreadOutputs) {}

  FREENORM_DEVICE void run() {
    // The prefetch is safe whatever the previous kernel writes, as L2 is coherent. Small folds are
    // all latency.
    if (const int k = first_k(); output_ < task_.weight.rows && k < task_.weight.columns) {
      asm volatile("prefetch.global.L2 [%0];" : : "l"(at<const Element>(task_.weight, k)));
    }
    cudaGridDependencySynchronize();
    cudaTriggerProgrammaticLaunchCompletion();

    if constexpr (kScales) {
      find_peaks();
    }
    Totals totals[kThreadOutputs] = {};
    for_each_chunk([&](WideChunk& weights, int k) { fold(weights, k, totals); });
    reduce(totals);
    write_terms(totals);
  }

 private:
  FREENORM_DEVICE void find_peaks() {
    for_each_chunk([&](WideChunk& weights, int k) {
      apply_gain(weights, k);
      for_each(weights, [&](float weight, int, int output) {
        peaks_[output] = fmaxf(peaks_[output], fabsf(weight));
      });
    });
    reduce(peaks_);
  }

  FREENORM_DEVICE void fold(WideChunk& weights, int k, Totals (&totals)[kThreadOutputs]) const {
    WideChunk offsets;
    read_along_k(norm_.bias, k, offsets);
    for_each_element([&](int i) { offsets[i] *= weights[i]; });
    apply_gain(weights, k);
    for_each(weights,
             [&](float& weight, int, int output) { weight *= power_of_two(exponent(output)); });
    const auto chunk = Chunk<Element>::rounding(weights);
    *at<Chunk<Element>>(task_.folded, k) = chunk;
    WideChunk rounded;
    chunk.unpack_to(rounded);
    for_each(rounded, [&](float weight, int, int output) { totals[output].sum += weight; });
    if (norm_.bias.size > 0) {
      for_each(weights, [&](float exact, int i, int output) {
        const float error =
            fabsf(exact) >= kLeastNormal ? __fdividef(rounded[i] - exact, exact) : 0;
        totals[output].offset += fmaf(offsets[i], error, offsets[i]);
      });
    }
  }

  // The exponent of the scale that brings the output's peak below 2^14.
  [[nodiscard]] FREENORM_DEVICE int exponent(int output) const {
    return kScales ? 14 - std::clamp(exponent_above(peaks_[output]), -99, 128) : 0;
  }

  FREENORM_DEVICE void write_terms(const Totals (&totals)[kThreadOutputs]) const {
    if (threadIdx.x < kLanesAcross && output_ < task_.weight.rows) {
#pragma unroll
      for (int i = 0; i < kThreadOutputs; ++i) {
        float* column = static_cast<float*>(task_.terms.data) + output_ + i;
        column[kSumRow * task_.terms.row_stride] = totals[i].sum;
        column[kScaleRow * task_.terms.row_stride] = power_of_two(-exponent(i));
        column[kOffsetRow * task_.terms.row_stride] =
            totals[i].offset + element_or(task_.bias, output_ + i, 0);
      }
    }
  }

  template <class Pointee, class View>
  [[nodiscard]] FREENORM_DEVICE Pointee* at(const View& matrix, int k) const {
    using Item = std::conditional_t<std::is_const_v<Pointee>, const Element, Element>;
    return reinterpret_cast<Pointee*>(
        static_cast<Item*>(matrix.data) +
        (kTransposed ? k * matrix.column_stride + output_ : output_ * matrix.row_stride + k));
  }

  static FREENORM_DEVICE int first_k() { return threadIdx.x / kLanesAcross * kThreadK; }

  // Calls `function(weights, k)` for the thread's chunks.
  template <class Function>
  FREENORM_DEVICE void for_each_chunk(Function function) const {
    const int end = output_ < task_.weight.rows ? static_cast<int>(task_.weight.columns) : 0;
    const int k_stride = blockDim.x / kLanesAcross * kThreadK;
    for (int first = first_k(); first < end; first += kBatch * k_stride) {
      Chunk<Element> chunks[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int k = first + i * k_stride;
        chunks[i] = k < end ? *at<const Chunk<Element>>(task_.weight, k) : Chunk<Element>{};
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (const int k = first + i * k_stride; k < end) {
          WideChunk weights;
          chunks[i].unpack_to(weights);
          function(weights, k);
        }
      }
    }
  }

  // Calls `function(weight, index, which of the thread's outputs)`.
  template <class Function>
  static FREENORM_DEVICE void for_each(WideChunk& weights, Function function) {
#pragma unroll
    for (int i = 0; i < kChunkElements; ++i) {
      function(weights[i], i, i % kThreadOutputs);
    }
  }

  static FREENORM_DEVICE void read_along_k(const ConstVector& vector, int k, WideChunk& values) {
    if constexpr (kTransposed) {
      const float value = element_or(vector, k, 0);
      for_each(values, [&](float& each, int, int) { each = value; });
    } else {
      read_chunk(vector, k, values);
    }
  }

  FREENORM_DEVICE void apply_gain(WideChunk& weights, int k) const {
    WideChunk gains;
    read_along_k(norm_.weight, k, gains);
    for_each(weights, [&](float& weight, int i, int) { weight *= norm_.gain_offset + gains[i]; });
  }

  // Called by the whole CTA. Combines the values of all threads that share an output, in a fixed
  // order. A kernel may call it only once for each type of value.
  template <class Value>
  static FREENORM_DEVICE void reduce(Value (&values)[kThreadOutputs]) {
    __shared__ Value by_warp[kMaxWarps][kLanesAcross][kThreadOutputs];
    const int place = threadIdx.x % kLanesAcross;
#pragma unroll
    for (int i = 0; i < kThreadOutputs; ++i) {
      for (int bit = kLanesAcross; bit < kWarpSize; bit *= 2) {
        const auto across = [&](float own) { return __shfl_xor_sync(kWholeWarp, own, bit); };
        values[i] = combined(values[i], map_floats(values[i], across));
      }
      if (threadIdx.x % kWarpSize == place) {
        by_warp[threadIdx.x / kWarpSize][place][i] = values[i];
      }
      values[i] = {};
    }
    __syncthreads();
#pragma unroll 1
    for (unsigned warp = 0; warp < blockDim.x / kWarpSize; ++warp) {
#pragma unroll
      for (int i = 0; i < kThreadOutputs; ++i) {
        values[i] = combined(values[i], by_warp[warp][place][i]);
      }
    }
  }

  const FoldTask& task_;
  const NormParams& norm_;
  int output_;  // The thread's first output.
  float peaks_[kThreadOutputs] = {};
};

template <class Element, bool kTransposed>
__global__ __launch_bounds__(kMaxWarps* kWarpSize) void fold_kernel(
    const __grid_constant__ FoldParams params) {
  Folder<Element, kTransposed>(params.tasks[blockIdx.y], params.norm).run();
}

template <bool kTransposed>
cudaError_t launch(std::span<const FoldTask> tasks, const NormParams& norm, cudaStream_t stream) {
  using Shape = Geometry<kTransposed>;
  FoldParams params{.tasks = {}, .norm = norm};
  std::int64_t widest = 0;
  for (std::size_t i = 0; i < tasks.size(); ++i) {
    params.tasks[i] = tasks[i];
    widest = std::max(widest, tasks[i].weight.rows);
  }
  // A CTA has as many warps as it takes to load all of K in one batch.
  const ConstMatrix& weight = tasks.front().weight;
  constexpr std::int64_t kWarpK = kWarpSize / Shape::kLanesAcross * Shape::kThreadK * kBatch;
  const auto warps = std::clamp<std::int64_t>(ceil_div(weight.columns, kWarpK), 1, kMaxWarps);
  const auto ctas = ceil_div<std::int64_t>(widest, Shape::kCtaOutputs);
  const Grid grid{.ctas = {static_cast<unsigned>(ctas), static_cast<unsigned>(tasks.size())},
                  .threads = static_cast<unsigned>(warps * kWarpSize),
                  .mode = LaunchMode::kProgrammatic};
  const auto kernel = find_instance<kBuiltDTypes>(
      weight.dtype, [&]<DType kDType>() { return &fold_kernel<ElementOf<kDType>, kTransposed>; });
  return launch_plain(kernel, grid, stream, params);
}

}  // namespace

cudaError_t launch_fold(std::span<const FoldTask> tasks, const NormParams& norm,
                        cudaStream_t stream) {
  return is_row_major(tasks.front().weight) ? launch<false>(tasks, norm, stream)
                                            : launch<true>(tasks, norm, stream);
}

}  // namespace freenorm::detail
