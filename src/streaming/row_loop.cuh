// One thread's part in a persistent row loop. See StreamingGrid.
#pragma once

#include "device/launch.cuh"
#include "device/sequences.h"
#include "streaming/column_sums.h"
#include "streaming/part_scheduler.cuh"
#include "streaming/row_segment.cuh"

namespace freenorm::detail {

// The shared memory in which a CTA adds up its row groups' column sums.
inline constexpr int kRowLoopScratchBytes =
    kMaxThreadsPerRow * StreamingGrid::thread_columns(Access::kChunks) * sizeof(float);

// There, a ragged row has room before and after its chunks for its loose columns.
constexpr int leading_margin(Access access) { return is_ragged(access) ? kChunkElements : 0; }
constexpr int margins(Access access) {
  return is_ragged(access) ? kChunkElements + kLooseSlots : 0;
}

inline Grid grid_of(const StreamingGrid& shape, int shared_bytes = 0) {
  const int margin_bytes = shape.row_groups * margins(shape.access) * sizeof(float);
  return {dim3(shape.segments, shape.ctas_down), dim3(shape.threads_per_row, shape.row_groups),
          std::max(shared_bytes, kRowLoopScratchBytes + margin_bytes)};
}

// The loop over one part. The parts take the rows in turn, one for each row group at a time.
template <Access kAccess>
class RowLoop {
 public:
  static constexpr int kThreadColumns = StreamingGrid::thread_columns(kAccess);
  using Segment = RowSegment<kAccess, kThreadColumns>;

  // With varlen `sequences`, the loop skips the rows that lie outside them all.
  FREENORM_DEVICE RowLoop(const RowQueues& queues, int part, const ConstMatrix& shape,
                          const Sequences& sequences = {})
      : queues_(queues),
        part_(part),
        begin_(sequences.is_varlen() ? sequences.offset(0) : 0),
        end_(sequences.is_varlen() ? sequences.offset(sequences.count)
                                   : static_cast<int>(shape.rows)),
        columns_(static_cast<int>(shape.columns)) {}

  // The same part of all the matrix's rows.
  [[nodiscard]] FREENORM_DEVICE RowLoop with_padding(const ConstMatrix& shape) const {
    return {queues_, part_, shape};
  }

  [[nodiscard]] FREENORM_DEVICE bool has(int row) const { return row < end_; }

  // The row group starts at first_row(), and moves down by row_increment().
  [[nodiscard]] FREENORM_DEVICE int first_row() const {
    return begin_ + part_ * blockDim.y + threadIdx.y;
  }
  [[nodiscard]] FREENORM_DEVICE int row_increment() const { return queues_.row_increment; }

  // Calls `function(row)` equally often in all of a CTA's row groups, so some rows lie past the
  // last. The caller should have requested the first rows.
  template <class Function>
  FREENORM_DEVICE void for_each_row(Function function) const {
    PartScheduler::claim_next(queues_);
#pragma unroll 1
    for (int top = begin_ + part_ * blockDim.y; has(top); top += row_increment()) {
      function(top + static_cast<int>(threadIdx.y));
    }
  }

  // Returns the thread's segment of a row, filled with zeros. A row past the last has no columns.
  [[nodiscard]] FREENORM_DEVICE Segment at(int row) const {
    if constexpr (is_ragged(kAccess)) {
      return has(row) ? Segment(row, piece(threadIdx.y)) : Segment(0, RowPiece{});
    } else {
      return has(row) ? Segment(row, first_column() + own_column(), chunk_stride(), columns_)
                      : Segment(0, columns_, chunk_stride(), columns_);
    }
  }

  // The thread's columns of a vector, plus `offset`.
  [[nodiscard]] FREENORM_DEVICE Segment columns_of(const ConstVector& vector, float offset) const {
    Segment segment = at(0);
    segment.read(vector, Replace{});
    segment.zip([&](float& value) { value += offset; });
    return segment;
  }

  // Syncs a row group of more than a warp, together with any row group that shares a warp with it.
  static FREENORM_DEVICE void sync_row_group() {
    const unsigned is_paired = blockDim.x % kWarpSize != 0 ? 1 : 0;
    // Barrier 0 is the whole CTA's.
    __barrier_sync_count(1 + (threadIdx.y >> is_paired), blockDim.x << is_paired);
  }

  // Called by the whole CTA. Writes this part of `sums`, given each thread's `own`.
  FREENORM_DEVICE void leave_part(const ColumnSums& sums, const Segment& own, void* scratch) const {
    if (sums.wanted()) {
      leave_part(sums.parts, own, scratch, threadIdx.x);
    }
  }

  // The same, for sums that are wanted. It holds one register fewer through the loop before it.
  FREENORM_DEVICE void leave_part(float* parts, const Segment& own, void* scratch) const {
    leave_part(parts, own, scratch, fresh_thread());
  }

 private:
  // `thread` is threadIdx.x.
  FREENORM_DEVICE void leave_part(float* parts, const Segment& own, void* scratch,
                                  unsigned thread) const {
    const unsigned own_group = fresh_row_group();
    const RowPiece own_piece = piece(own_group);
    Segment placed(0, own_piece, thread);
    placed.zip([](float& value, float sum) { value = sum; }, own);
    // A row group's chunks are aligned in the scratch, with any loose columns on either side.
    const auto chunks_of = [&](unsigned row_group) {
      return static_cast<float*>(scratch) + row_group * (span() + margins(kAccess)) +
             leading_margin(kAccess);
    };
    __syncthreads();  // Guards overwriting the scratch.
    placed.write_from(chunks_of(own_group) + thread * Segment::kWidth);
    __syncthreads();  // Guards reading the scratch.
    // A CTA with several row groups has whole rows, so all its threads have the same bounds.
    float* part = parts + std::int64_t{part_} * queues_.part_columns;
    for (int column = own_piece.begin + own_group * blockDim.x + thread; column < own_piece.end;
         column += blockDim.x * blockDim.y) {
      float total = 0;
#pragma unroll 8
      for (unsigned row_group = 0; row_group < blockDim.y; ++row_group) {
        total += chunks_of(row_group)[column - piece(row_group).chunks_begin];
      }
      part[column] = total;
    }
  }

  // These return threadIdx.x and threadIdx.y. What follows from them is not computed ahead of the
  // loop, where it would hold registers throughout.
  static FREENORM_DEVICE unsigned fresh_thread() {
    unsigned thread = 0;
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
    return thread;
  }
  static FREENORM_DEVICE unsigned fresh_row_group() {
    unsigned row_group = 0;
    asm volatile("mov.u32 %0, %%tid.y;" : "=r"(row_group));
    return row_group;
  }

  // What a row group holds of each of its rows.
  [[nodiscard]] FREENORM_DEVICE RowPiece piece(unsigned row_group) const {
    return RowPiece::of(kAccess, begin_ + part_ * blockDim.y + row_group, columns_, first_column(),
                        span());
  }

  // span() and first_column() give the CTA's columns, and own_column() the thread's first among
  // them.
  static FREENORM_DEVICE int span() { return blockDim.x * kThreadColumns; }
  static FREENORM_DEVICE int first_column() { return blockIdx.x * span(); }
  static FREENORM_DEVICE int own_column() { return threadIdx.x * Segment::kWidth; }
  static FREENORM_DEVICE int chunk_stride() { return blockDim.x * Segment::kWidth; }

  const RowQueues& queues_;
  int part_;
  int begin_;
  int end_;
  int columns_;
};

}  // namespace freenorm::detail
