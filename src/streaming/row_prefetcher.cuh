// Prefetches a thread's next rows of one operand into shared memory that is the thread's own.
// Registers could not hold enough rows to keep DRAM busy.
#pragma once

#include "device/async_copy.cuh"
#include "streaming/row_loop.cuh"

namespace freenorm::detail {

// The shared memory that one stage of an operand takes, for a whole CTA. Each thread has a word for
// a loose column, after all the chunks.
constexpr int prefetch_stage_bytes(Access access, DType dtype) {
  const int chunks = StreamingGrid::thread_columns(access) * size_of(dtype);
  const int loose = is_ragged(access) ? sizeof(std::uint32_t) : 0;
  return access == Access::kElements ? 0 : kMaxThreadsPerRow * (chunks + loose);
}

// The caller commits the requests, and waits for them. Rows that are not aligned cannot be copied,
// so they wait in the cache instead. The slots of kSlotThreads threads lie together: those of a
// whole CTA, or of one warp.
template <Access kAccess, int kSlotThreads = kMaxThreadsPerRow>
class RowPrefetcher {
  static_assert(kSlotThreads == kMaxThreadsPerRow || !is_ragged(kAccess));
  using Segment = typename RowLoop<kAccess>::Segment;

 public:
  // The operand must be present, and `slots` must have its threads' share of prefetch_stage_bytes.
  FREENORM_DEVICE RowPrefetcher(const ConstMatrix& operand, std::byte* slots)
      : operand_(operand), slots_(reinterpret_cast<uint4*>(slots) + thread()) {}

  // Chunks past the row land as zeros.
  FREENORM_DEVICE void request(const Segment& place) const {
    if constexpr (kAccess == Access::kElements) {
      prefetch(place);
    } else {
      dtype() == DType::kFloat32 ? request_as<float>(place) : request_as<BFloat16>(place);
    }
  }

  // Sets `value = combine(value, element)` from the row that was requested.
  template <class Combine>
  FREENORM_DEVICE void read(Segment& segment, Combine combine) const {
    if constexpr (kAccess == Access::kElements) {
      segment.read(operand_, combine);
    } else {
      with_element(dtype(), [&]<class Element>(Element) {
        typename Segment::template Stored<Element> landed[Segment::kChunks];
        for_each_quadword<Element>([&](uint4& slot, int chunk, int quadword) {
          reinterpret_cast<uint4*>(&landed[chunk])[quadword] = slot;
        });
        segment.read_loaded(landed, combine);
        if constexpr (is_ragged(kAccess)) {
          const auto* word = reinterpret_cast<const Element*>(&loose_slot<Element>());
          segment.read_loose(word[loose_place<Element>(segment)], combine);
        }
      });
    }
  }

  // Does the same a chunk at a time, which takes half the registers and twice the branches.
  template <class Combine>
  FREENORM_DEVICE void read_by_chunks(Segment& segment, Combine combine) const {
    static_assert(kAccess == Access::kChunks);
#pragma unroll
    for (int wanted = 0; wanted < Segment::kChunks; ++wanted) {
      with_element(dtype(), [&]<class Element>(Element) {
        typename Segment::template Stored<Element> landed;
        for_each_quadword<Element>([&](uint4& slot, int chunk, int quadword) {
          if (chunk == wanted) {
            reinterpret_cast<uint4*>(&landed)[quadword] = slot;
          }
        });
        segment.read_loaded(wanted, landed, combine);
      });
    }
  }

 private:
  [[nodiscard]] FREENORM_DEVICE DType dtype() const { return dtype_under(kAccess, operand_.dtype); }

  static FREENORM_DEVICE unsigned thread() {
    const unsigned in_cta = threadIdx.y * blockDim.x + threadIdx.x;
    return kSlotThreads == kMaxThreadsPerRow ? in_cta : in_cta % kSlotThreads;
  }

  template <class Element>
  [[nodiscard]] FREENORM_DEVICE std::uint32_t& loose_slot() const {
    constexpr int kQuadwords = Segment::kChunks * sizeof(Element) * kChunkElements / sizeof(uint4);
    return reinterpret_cast<std::uint32_t*>(slots_ - thread() +
                                            kQuadwords * kMaxThreadsPerRow)[thread()];
  }

  // Which element of its aligned word the loose column is.
  template <class Element>
  static FREENORM_DEVICE unsigned loose_place(const Segment& segment) {
    return segment.loose_offset() % (sizeof(std::uint32_t) / sizeof(Element));
  }

  // Neighbouring threads have neighbouring slots, so no access has a bank conflict.
  template <class Element, class Function>
  FREENORM_DEVICE void for_each_quadword(Function function) const {
    constexpr int kQuadwords = sizeof(Element) * kChunkElements / sizeof(uint4);
#pragma unroll
    for (int i = 0; i < Segment::kChunks * kQuadwords; ++i) {
      function(slots_[i * kSlotThreads], i / kQuadwords, i % kQuadwords);
    }
  }

  template <class Element>
  FREENORM_DEVICE void request_as(const Segment& place) const {
    const Element* first = place.template first_in<const Element>(operand_);
    for_each_quadword<Element>([&](uint4& slot, int chunk, int quadword) {
      cp_async_zfill<sizeof(Element) == sizeof(float)>(
          slot, reinterpret_cast<const uint4*>(first + place.offset_of(chunk)) + quadword,
          place.has(chunk));
    });
    if constexpr (is_ragged(kAccess)) {
      // A copy starts at an aligned word, and this one ends with the loose column. An element
      // before that is in the matrix too, since the matrix is aligned and has no padding. Nothing
      // uses it.
      const int before = loose_place<Element>(place);
      cp_async_prefix(loose_slot<Element>(), first + (place.loose_offset() - before),
                      place.has_loose() ? (before + 1) * sizeof(Element) : 0);
    }
  }

  // Neighbouring threads each ask for a different one of their elements, so one request each covers
  // every sector.
  FREENORM_DEVICE void prefetch(const Segment& place) const {
    const int element = threadIdx.x % Segment::kChunks;
    if (place.has(element)) {
      with_element(dtype(), [&]<class Element>(Element) {
        prefetch_to_l1(place.template first_in<const Element>(operand_) + place.offset_of(element));
      });
    }
  }

  const ConstMatrix& operand_;
  uint4* slots_;
};

struct RowStatistics {
  float mean;
  float rstd;
};

// Prefetches a row's mean and rstd, which an ordinary load would bring too late. Each thread asks
// for one of the two, and has the other from its neighbour.
class StatisticsPrefetcher {
 public:
  static constexpr int kStageBytes = kMaxThreadsPerRow * sizeof(float);

  // A null mean is zero.
  FREENORM_DEVICE StatisticsPrefetcher(const float* mean, const float* rstd, std::byte* slots)
      : source_(takes_mean() ? mean : rstd),
        slot_(reinterpret_cast<float*>(slots)[threadIdx.y * blockDim.x + threadIdx.x]) {}

  FREENORM_DEVICE void request(unsigned row, bool exists) const {
    cp_async_prefix(slot_, source_ + row, exists && source_ != nullptr ? sizeof(float) : 0);
  }

  // Called by a whole warp.
  [[nodiscard]] FREENORM_DEVICE RowStatistics read() const {
    return {__shfl_sync(kWholeWarp, slot_, 0, 2), __shfl_sync(kWholeWarp, slot_, 1, 2)};
  }

 private:
  static FREENORM_DEVICE bool takes_mean() { return threadIdx.x % 2 == 0; }

  const float* source_;
  float& slot_;
};

}  // namespace freenorm::detail
