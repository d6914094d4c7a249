// Elementwise passes over heads. A thread has one chunk, and the threads along x have one head of
// one token.
#include <algorithm>
#include <bit>

#include "attention/head_passes.h"
#include "attention/part_sum.cuh"
#include "device/built_dtypes.h"
#include "device/chunk.cuh"
#include "device/dependent_launch.cuh"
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

constexpr int kPartsInFlight = 4;

// Few chunks may have many parts, so the threads along z share them.
__global__ __launch_bounds__(kThreads, 3) void merge_splits(const SplitMerge merge) {
  const SplitParts& parts = merge.parts;
  const OwnChunk chunk(merge.result);
  await_previous_kernel();
  admit_next_kernel();
  const bool counts = chunk.exists && chunk.is_in(merge.sequences);
  const bool softmax = parts.totals != nullptr;
  PartSum sum = PartSum::of_none();
  for (int first = threadIdx.z * kPartsInFlight; counts && first < parts.splits;
       first += blockDim.z * kPartsInFlight) {
    WideChunk loaded[kPartsInFlight];
    SoftmaxTotal totals[kPartsInFlight];
#pragma unroll
    for (int i = 0; i < kPartsInFlight; ++i) {
      const int split = min(first + i, parts.splits - 1);
      read_chunk(parts.row(split, chunk.token, chunk.head) + threadIdx.x * kChunkElements,
                 loaded[i]);
      totals[i] = softmax ? parts.total(split, chunk.token, chunk.head) : SoftmaxTotal{};
    }
#pragma unroll
    for (int i = 0; i < kPartsInFlight; ++i) {
      if (first + i < parts.splits) {
        sum.add(loaded[i], totals[i], merge.rate);
      }
    }
  }

  __shared__ PartSum sums[kThreads];
  const unsigned sharers_apart = blockDim.x * blockDim.y;
  PartSum* of_chunk = &sums[threadIdx.y * blockDim.x + threadIdx.x];
  if (threadIdx.z > 0) {
    of_chunk[threadIdx.z * sharers_apart] = sum;
  }
  __syncthreads();  // Guards reading the other threads' sums.
  if (!counts || threadIdx.z > 0) {
    return;
  }
  for (unsigned sharer = 1; sharer < blockDim.z; ++sharer) {
    sum.add(of_chunk[sharer * sharers_apart], merge.rate);
  }
  const SoftmaxTotal total = softmax ? sum.finish_softmax() : SoftmaxTotal{};
  with_element(merge.result.dtype, [&]<class Element>(Element) {
    write_chunk(chunk.in<Element>(merge.result), sum.values);
  });
  if (merge.lse != nullptr && threadIdx.x == 0) {
    merge.lse[chunk.head * parts.tokens + chunk.token] = total.lse(merge.rate);
  }
}

// Up to `sharers` threads have each chunk.
Grid grid_over(const ConstHeads& shape, unsigned sharers = 1) {
  constexpr unsigned kMostSharers = 16;
  // The shuffles of dot_heads need a power of two.
  const unsigned chunks = std::bit_ceil(static_cast<unsigned>(shape.head_size / kChunkElements));
  const unsigned depth = std::min({std::bit_ceil(sharers), kMostSharers, kThreads / chunks});
  const dim3 threads(chunks, kThreads / chunks / depth, depth);
  const std::int64_t rows = shape.batch * shape.tokens * shape.heads;
  return {static_cast<unsigned>(ceil_div<std::int64_t>(rows, threads.y)), threads};
}

template <class... Parameters>
cudaError_t launch_over(const Grid& grid, void (*kernel)(Parameters...), cudaStream_t stream,
                        const Parameters&... arguments) {
  return grid.ctas.x > 0 ? launch_plain(kernel, grid, stream, arguments...) : cudaSuccess;
}

}  // namespace

cudaError_t launch_add_heads(const Heads& sum, const ConstHeads& a, const ConstHeads& b,
                             const Sequences& sequences, cudaStream_t stream) {
  return launch_over(grid_over(a), add_heads, stream, sum, a, b, sequences);
}

cudaError_t launch_dot_heads(float* dots, const ConstHeads& a, const ConstHeads& b,
                             cudaStream_t stream) {
  const auto kernel = find_instance<kBuiltDTypes>(
      a.dtype, [&]<DType kDType>() { return &dot_heads<ElementOf<kDType>>; });
  return launch_over(grid_over(a), kernel, stream, dots, a, b);
}

cudaError_t launch_merge_splits(const SplitMerge& merge, bool is_on_hopper, cudaStream_t stream) {
  Grid grid = grid_over(merge.result, ceil_div(merge.parts.splits, kPartsInFlight));
  grid.mode = earliest_mode(is_on_hopper);
  return launch_over(grid, merge_splits, stream, merge);
}

}  // namespace freenorm::detail
