// The inputs of a block's backward pass, on their way through one thread's shared memory.
//
// A row's early inputs are one group of copies, and its late inputs are the next. Each group is
// requested again as soon as it has been read, so the other is in flight meanwhile.
#pragma once

#include "streaming/block/block_backward_params.h"
#include "streaming/row_prefetcher.cuh"

namespace freenorm::detail {

template <Access kAccess>
class BlockInputs {
  using Segment = typename RowLoop<kAccess>::Segment;
  using Statistics = float[2][2][kBlockThreads];  // For each stage, of each norm.

 public:
  static constexpr int kSharedBytes = sizeof(Statistics);

  // The row that a stage is to hold next. Past the strip, it is one that the matrix lacks.
  struct Request {
    int row;
    bool changes_sample;  // The stage does not yet hold the vectors of the row's sample.
  };

  FREENORM_DEVICE BlockInputs(const BlockBackwardParams& params, const RowLoop<kAccess>& row_loop,
                              std::byte* shared)
      : params_(params),
        row_loop_(row_loop),
        slots_(shared + (threadIdx.y * blockDim.x + threadIdx.x) / kWarpSize * params.stages *
                            params.warp_stage_bytes) {}

  [[nodiscard]] FREENORM_DEVICE bool has(int index) const {
    return params_.inputs[index].is_present();
  }

  [[nodiscard]] FREENORM_DEVICE RowPrefetcher<kAccess, kWarpSize> operator[](int index) const {
    const BlockInput& input = params_.inputs[index];
    return {input.matrix, slots_ + stage_ * params_.warp_stage_bytes + input.offset};
  }

  // Sets `value = combine(value, element)` from the vector of a row's sample, unless that input is
  // absent.
  template <class Combine>
  FREENORM_DEVICE void read_vector(int index, int row, Segment& values, Combine combine) const {
    if (!has(index)) {
      return;
    }
    if constexpr (kAccess == Access::kElements) {
      const int sample = row_loop_.has(row) ? params_.strips.sample_of(row) : 0;
      values.read(row_as_vector(params_.inputs[index].matrix, sample), combine);
    } else {
      (*this)[index].read_by_chunks(values, combine);
    }
  }

  [[nodiscard]] FREENORM_DEVICE StatisticsPrefetcher norm_statistics() const {
    return {params_.norm.mean, params_.norm.rstd, statistics(0)};
  }

  // The branch needs no mean. With rstd in its place, all threads have the same address.
  [[nodiscard]] FREENORM_DEVICE StatisticsPrefetcher branch_statistics() const {
    return {params_.branch_norm.rstd, params_.branch_norm.rstd, statistics(1)};
  }

  // Waits for the oldest group of copies.
  FREENORM_DEVICE void wait() const {
    params_.stages == 2 ? cp_async_wait<3>() : cp_async_wait<1>();
  }

  FREENORM_DEVICE void request_early(Request next) const {
    if (params_.norm.is_present) {
      norm_statistics().request(next.row, row_loop_.has(next.row));
    }
    request<0, BlockInput::kFirstLate>(next);
  }

  // Moves on to the next stage too.
  FREENORM_DEVICE void request_late(Request next) {
    if (params_.branch_norm.is_present) {
      branch_statistics().request(next.row, row_loop_.has(next.row));
    }
    request<BlockInput::kFirstLate, BlockInput::kCount>(next);
    stage_ = params_.stages - 1 - stage_;
  }

 private:
  template <int kBegin, int kEnd>
  FREENORM_DEVICE void request(Request next) const {
    const auto request_all = [&](bool per_sample, const Segment& place) {
#pragma unroll
      for (int index = kBegin; index < kEnd; ++index) {
        if (BlockInput::is_per_sample(index) == per_sample && has(index)) {
          (*this)[index].request(place);
        }
      }
    };
    request_all(false, row_loop_.at(next.row));
    if (next.changes_sample) {
      const bool exists = row_loop_.has(next.row);
      request_all(true, row_loop_.at(exists ? params_.strips.sample_of(next.row) : next.row));
    }
    cp_async_commit();
  }

  [[nodiscard]] FREENORM_DEVICE std::byte* statistics(int norm) const {
    __shared__ Statistics shared;
    return reinterpret_cast<std::byte*>(shared[stage_][norm]);
  }

  const BlockBackwardParams& params_;
  RowLoop<kAccess> row_loop_;
  std::byte* slots_;  // Those of the thread's warp.
  int stage_ = 0;
};

}  // namespace freenorm::detail
