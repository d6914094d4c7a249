// Elementwise passes over heads. A thread has one chunk, and the threads along x have one head of
// one token.
#include <bit>
#include <cfloat>

#include "attention/head_passes.h"
#include "device/built_dtypes.h"
#include "device/chunk.cuh"
#include "device/launch.cuh"

namespace freenorm::detail {
namespace {

constexpr int kThreads = 256;

struct OwnChunk {
  unsigned head;
  unsigned token;  // Counted through the whole batch.
  unsigned entry;
  unsigned row;
  bool exists;

  FREENORM_DEVICE explicit OwnChunk(const ConstHeads& shape) {
    const unsigned index = blockIdx.x * blockDim.y + threadIdx.y;
    head = index % static_cast<unsigned>(shape.heads);
    token = index / static_cast<unsigned>(shape.heads);
    entry = token / static_cast<unsigned>(shape.tokens);
    row = token % static_cast<unsigned>(shape.tokens);
    exists = entry < shape.batch && threadIdx.x * kChunkElements < shape.head_size;
  }

  [[nodiscard]] FREENORM_DEVICE bool is_in(const Sequences& sequences) const {
    const auto index = static_cast<int>(token);
    return sequences.offset(0) <= index && index < sequences.offset(sequences.count);
  }

  template <class Element, class Void>
  [[nodiscard]] FREENORM_DEVICE Element* in(const BasicHeads<Void>& view) const {
    return static_cast<Element*>(view.data) + entry * view.batch_stride + row * view.token_stride +
           head * view.head_stride + threadIdx.x * kChunkElements;
  }

  // A chunk that is not `wanted` reads as zeros.
  FREENORM_DEVICE void read(const ConstHeads& view, bool wanted, WideChunk& values) const {
    const void* first = view.dtype == DType::kFloat32
                            ? static_cast<const void*>(in<const float>(view))
                            : in<const std::uint16_t>(view);
    read_chunk({wanted ? first : nullptr, view.dtype}, 0, values);
  }
};

__global__ __launch_bounds__(kThreads) void add_heads(const Heads sum, const ConstHeads a,
                                                      const ConstHeads b,
                                                      const Sequences sequences) {
  const OwnChunk chunk(a);
  if (!chunk.exists) {
    return;
  }
  const bool counts = chunk.is_in(sequences);
  WideChunk values;
  WideChunk addends;
  chunk.read(a, counts, values);
  chunk.read(b, counts && b.data != nullptr, addends);
  for_each_element([&](int i) { values[i] += addends[i]; });
  with_element(sum.dtype,
               [&]<class Element>(Element) { write_chunk(chunk.in<Element>(sum), values); });
}

template <class Element>
__global__ __launch_bounds__(kThreads) void dot_heads(float* dots, const ConstHeads a,
                                                      const ConstHeads b) {
  const OwnChunk chunk(a);
  const auto load = [&](const ConstHeads& view) {
    return Chunk<Element>{
        chunk.exists ? *reinterpret_cast<const uint4*>(chunk.in<const Element>(view)) : uint4{}};
  };
  // Both loads start before either is used.
  const Chunk<Element> loaded[] = {load(a), load(b)};
  WideChunk left;
  WideChunk right;
  loaded[0].unpack_to(left);
  loaded[1].unpack_to(right);
  float dot = 0;
  for_each_element([&](int i) { dot = fmaf(left[i], right[i], dot); });
  for (unsigned distance = blockDim.x / 2; distance > 0; distance /= 2) {
    dot += __shfl_xor_sync(kWholeWarp, dot, distance);
  }
  if (chunk.exists && threadIdx.x == 0) {
    dots[chunk.head * a.batch * a.tokens + chunk.token] = dot;
  }
}

__global__ __launch_bounds__(kThreads) void merge_splits(const SplitMerge merge) {
  const ConstHeads& parts = merge.parts;
  const OwnChunk chunk(parts);
  if (!chunk.exists || !chunk.is_in(merge.sequences)) {
    return;
  }
  const bool softmax = merge.totals != nullptr;
  const std::int64_t tokens = parts.batch * parts.tokens;
  const std::int64_t own_lse = chunk.head * tokens + chunk.token;
  const auto total_of = [&](int split) {
    return merge.totals[split * parts.heads * tokens + own_lse];
  };
  float peak = -FLT_MAX;  // It is finite, so that a split that saw no key gives no NaN.
  for (int split = 0; softmax && split < merge.splits; ++split) {
    peak = fmaxf(peak, total_of(split).peak);
  }
  WideChunk sums = {};
  float weights = 0;
#pragma unroll 4
  for (int split = 0; split < merge.splits; ++split) {
    WideChunk part;
    read_chunk(chunk.in<const float>(parts) + split * parts.batch * parts.batch_stride, part);
    const SoftmaxTotal total = softmax ? total_of(split) : SoftmaxTotal{peak, 0};
    const float weight = exp2f(fmaf(total.peak - peak, merge.rate, total.log_sum));
    for_each_element([&](int i) { sums[i] = fmaf(part[i], weight, sums[i]); });
    weights += weight;
  }
  const float factor = softmax && weights != 0 ? __fdividef(1, weights) : 1;
  for_each_element([&](int i) { sums[i] *= factor; });
  with_element(merge.result.dtype,
               [&]<class Element>(Element) { write_chunk(chunk.in<Element>(merge.result), sums); });
  if (merge.lse != nullptr && threadIdx.x == 0) {
    merge.lse[own_lse] = SoftmaxTotal{peak, log2f(weights)}.lse(merge.rate);
  }
}

template <class... Parameters>
cudaError_t launch_over(const ConstHeads& shape, void (*kernel)(Parameters...), cudaStream_t stream,
                        const Parameters&... arguments) {
  // The shuffles of dot_heads need a power of two.
  const unsigned chunks = std::bit_ceil(static_cast<unsigned>(shape.head_size / kChunkElements));
  const dim3 threads(chunks, kThreads / chunks);
  const auto ctas = static_cast<unsigned>(
      ceil_div<std::int64_t>(shape.batch * shape.tokens * shape.heads, threads.y));
  return ctas > 0 ? launch_plain(kernel, {ctas, threads}, stream, arguments...) : cudaSuccess;
}

}  // namespace

cudaError_t launch_add_heads(const Heads& sum, const ConstHeads& a, const ConstHeads& b,
                             const Sequences& sequences, cudaStream_t stream) {
  return launch_over(a, add_heads, stream, sum, a, b, sequences);
}

cudaError_t launch_dot_heads(float* dots, const ConstHeads& a, const ConstHeads& b,
                             cudaStream_t stream) {
  const auto kernel = find_instance<kBuiltDTypes>(
      a.dtype, [&]<DType kDType>() { return &dot_heads<ElementOf<kDType>>; });
  return launch_over(a, kernel, stream, dots, a, b);
}

cudaError_t launch_merge_splits(const SplitMerge& merge, cudaStream_t stream) {
  return launch_over(merge.parts, merge_splits, stream, merge);
}

}  // namespace freenorm::detail
