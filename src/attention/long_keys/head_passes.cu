// Elementwise passes over heads. A thread has one chunk, and the threads along x have one head of
// one token.
#include <bit>

#include "attention/long_keys/head_passes.h"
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
  const auto token = static_cast<int>(chunk.token);
  const bool counts = sequences.offset(0) <= token && token < sequences.offset(sequences.count);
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

}  // namespace freenorm::detail
