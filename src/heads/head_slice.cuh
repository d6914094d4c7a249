// One thread's slice of a head, in a streaming kernel. See slice_layout.h.
#pragma once

#include <cuda/std/limits>

#include "device/async_copy.cuh"
#include "device/chunk.cuh"
#include "heads/slice_layout.h"

namespace freenorm::detail {

// The values of a slice. Those past the head's end are zero.
struct SliceValues {
  WideChunk halves[2] = {};

  [[nodiscard]] FREENORM_DEVICE float& operator[](int element) {
    return halves[element / kSlicePairs][element % kSlicePairs];
  }
};

// Calls `function(element)` with constant indices.
template <class Function>
FREENORM_DEVICE void for_each_in_slice(Function function) {
#pragma unroll
  for (int element = 0; element < kSliceElements; ++element) {
    function(element);
  }
}

// A slice of 16-bit values. Keeping it so lets further loads start before it has arrived.
struct PackedSlice {
  uint4 halves[2] = {};

  [[nodiscard]] FREENORM_DEVICE SliceValues unpacked(DType dtype) const {
    SliceValues slice;
    const auto unpack_as = [&]<class Element>(Element) {
      Chunk<Element>{halves[0]}.unpack_to(slice.halves[0]);
      Chunk<Element>{halves[1]}.unpack_to(slice.halves[1]);
    };
    dtype == DType::kBFloat16 ? unpack_as(BFloat16{}) : unpack_as(Float16{});
    return slice;
  }
};

// The angles of a slice's pairs. The first `count` of those are rotated.
struct SliceAngles {
  WideChunk cos = {};
  WideChunk sin = {};
  int count = 0;
};

// With kInChunks, the head has whole slices, and all that is read or written is aligned. Each `at`
// counts elements from `data` to the head's first column.
template <bool kInChunks>
class HeadThread {
 public:
  FREENORM_DEVICE HeadThread(const HeadLayout& layout, int group_size)
      : layout_(layout),
        group_size_(group_size),
        slice_(threadIdx.x & (group_size - 1)),
        share_(1 / static_cast<float>(layout.size)) {}

  [[nodiscard]] FREENORM_DEVICE int group() const { return threadIdx.x / group_size_; }

  [[nodiscard]] FREENORM_DEVICE int column(int element) const {
    const int within = kInChunks ? element % kSlicePairs : 0;
    return slice_column(layout_, slice_, element - within) + within;
  }

  [[nodiscard]] FREENORM_DEVICE bool has(int element) const {
    return kInChunks ? slice_ * kSliceElements + element / kSlicePairs * kSlicePairs < layout_.size
                     : column(element) >= 0;
  }

  [[nodiscard]] FREENORM_DEVICE PackedSlice fetch(const void* data, std::int64_t at) const {
    const auto* head = static_cast<const std::uint16_t*>(data) + at;
    PackedSlice packed;
    if constexpr (kInChunks) {
      for_each_chunk([&](int half, int first) {
        packed.halves[half] = *reinterpret_cast<const uint4*>(head + first);
      });
    } else {
      std::uint16_t bits[kSliceElements];
      for_each_in_slice([&](int i) { bits[i] = has(i) ? head[column(i)] : 0; });
      std::memcpy(packed.halves, bits, sizeof bits);
    }
    return packed;
  }

  // Brings what `fetch` will read into L2.
  FREENORM_DEVICE void prefetch(const void* data, std::int64_t at) const {
    if constexpr (kInChunks) {
      const auto* head = static_cast<const std::uint16_t*>(data) + at;
      for_each_chunk([&](int, int first) { prefetch_to_l2(head + first); });
    }
  }

  [[nodiscard]] FREENORM_DEVICE SliceValues read(const void* data, DType dtype,
                                                 std::int64_t at) const {
    if (dtype != DType::kFloat32) {
      return fetch(data, at).unpacked(dtype);
    }
    const float* head = static_cast<const float*>(data) + at;
    SliceValues slice;
    if constexpr (kInChunks) {
      for_each_chunk([&](int half, int first) { read_chunk(head + first, slice.halves[half]); });
    } else {
      for_each_in_slice([&](int i) { slice[i] = has(i) ? head[column(i)] : 0; });
    }
    return slice;
  }

  // An absent vector gives zeros.
  [[nodiscard]] FREENORM_DEVICE SliceValues read(const ConstVector& vector,
                                                 std::int64_t at = 0) const {
    return vector.size > 0 ? read(vector.data, vector.dtype, at) : SliceValues{};
  }

  template <class Element>
  FREENORM_DEVICE void write(SliceValues slice, Element* head) const {
    if constexpr (kInChunks) {
      for_each_chunk([&](int half, int first) { write_chunk(head + first, slice.halves[half]); });
    } else {
      for_each_in_slice([&](int i) {
        if (has(i)) {
          head[column(i)] = static_cast<Element>(slice[i]);
        }
      });
    }
  }

  // Writes to a matrix of 16-bit values.
  FREENORM_DEVICE void write(const SliceValues& slice, const Matrix& matrix, int row,
                             int head) const {
    const std::int64_t at = row * matrix.row_stride + head * layout_.size;
    matrix.dtype == DType::kBFloat16 ? write(slice, static_cast<BFloat16*>(matrix.data) + at)
                                     : write(slice, static_cast<Float16*>(matrix.data) + at);
  }

  [[nodiscard]] FREENORM_DEVICE SliceAngles angles(const RopeTables& tables, int row) const {
    const int first = slice_ * kSlicePairs;
    SliceAngles angles{.count = layout_.rotary_size / 2 - first};
    if (angles.count <= 0) {
      return angles;
    }
    const int position = tables.row_for(row);
    if (position < 0) {
      for_each_element(
          [&](int i) { angles.cos[i] = cuda::std::numeric_limits<float>::quiet_NaN(); });
      return angles;
    }
    with_element(tables.cos.dtype, [&]<class Element>(Element) {
      const auto read_row = [&](const ConstMatrix& table, WideChunk& values) {
        const auto* source = static_cast<const Element*>(table.data) + position * table.row_stride;
        if constexpr (!kInChunks) {
          for_each_element([&](int i) {
            values[i] = i < angles.count ? static_cast<float>(source[first + i]) : 0;
          });
        } else if constexpr (sizeof(Element) == 2) {
          Chunk<Element>{*reinterpret_cast<const uint4*>(source + first)}.unpack_to(values);
        } else {
          read_chunk(source + first, values);
        }
      };
      read_row(tables.cos, angles.cos);
      read_row(tables.sin, angles.sin);
    });
    return angles;
  }

  // A `kSign` of -1 undoes the rotation.
  template <int kSign>
  FREENORM_DEVICE void rotate(SliceValues& slice, const SliceAngles& angles) const {
    if (angles.count <= 0) {
      return;
    }
    with_flag(layout_.is_interleaved, [&](auto is_interleaved) {
      for_each_element([&](int i) {
        if (kInChunks || i < angles.count) {
          rotate_pair(slice[is_interleaved ? 2 * i : i],
                      slice[is_interleaved ? 2 * i + 1 : i + kSlicePairs], angles.cos[i],
                      kSign * angles.sin[i]);
        }
      });
    });
  }

  // All the CTA's threads call the members below.

  // The mean of `term(element)` over the head. A term past the head's end must be zero.
  template <class Term>
  [[nodiscard]] FREENORM_DEVICE float mean(Term term) const {
    float sum = 0;
    for_each_in_slice([&](int i) { sum += term(i); });
#pragma unroll 1
    for (int distance = min(group_size_, kWarpSize) / 2; distance > 0; distance /= 2) {
      sum += __shfl_xor_sync(kWholeWarp, sum, distance);
    }
    return (group_size_ > kWarpSize ? sum_of_warps(sum) : sum) * share_;
  }

  // Returns the rstd.
  FREENORM_DEVICE float normalize(SliceValues& slice, bool subtracts_mean, float eps) const {
    if (subtracts_mean) {
      const float centre = mean([&](int i) { return slice[i]; });
      for_each_in_slice([&](int i) { slice[i] = has(i) ? slice[i] - centre : 0; });
    }
    const float rstd = rsqrtf(mean([&](int i) { return slice[i] * slice[i]; }) + eps);
    for_each_in_slice([&](int i) { slice[i] *= rstd; });
    return rstd;
  }

 private:
  template <class Function>
  FREENORM_DEVICE void for_each_chunk(Function function) const {
    if (has(0)) {
      function(0, column(0));
    }
    if (has(kSlicePairs)) {
      function(1, column(kSlicePairs));
    }
  }

  [[nodiscard]] FREENORM_DEVICE float sum_of_warps(float warp_sum) const {
    __shared__ float sums[kHeadCtaThreads / kWarpSize];
    __syncthreads();  // Guards overwriting the sums of the previous call.
    if (threadIdx.x % kWarpSize == 0) {
      sums[threadIdx.x / kWarpSize] = warp_sum;
    }
    __syncthreads();  // Guards reading the sums.
    float total = 0;
#pragma unroll 1
    for (int thread = 0; thread < group_size_; thread += kWarpSize) {
      total += sums[(threadIdx.x - slice_ + thread) / kWarpSize];
    }
    return total;
  }

  const HeadLayout& layout_;
  int group_size_;
  int slice_;
  float share_;  // That of one column in a mean.
};

}  // namespace freenorm::detail
