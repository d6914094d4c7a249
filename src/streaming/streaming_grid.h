// How the streaming kernels spread a matrix over threads.
#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <span>

#include "scheduler/work_queues.h"
#include "streaming/row_piece.h"

namespace freenorm::detail {

// The smallest row group still accesses 64 bytes or more of a row's chunks at once.
inline constexpr int kMinThreadsPerRow = 4;
inline constexpr int kMaxThreadsPerRow = 512;
inline constexpr int kHalfWarp = kWarpSize / 2;
// The most CTAs that share a row in one cluster. Larger clusters would leave many SMs idle.
inline constexpr int kMostCtasPerRow = 4;

// Rounds `wanted` to the size of a row group: a power of two up to a warp, or else whole warps.
constexpr int row_group_size(Access access, std::int64_t wanted) {
  const int fewest = is_ragged(access) ? kLooseSlots : kMinThreadsPerRow;
  const auto threads =
      static_cast<unsigned>(std::clamp<std::int64_t>(wanted, fewest, kMaxThreadsPerRow));
  return static_cast<int>(threads <= kWarpSize ? std::bit_ceil(threads)
                                               : round_up<unsigned>(threads, kWarpSize));
}

// The most chunks that a thread of the forward pass holds: packed, or else in fp32.
inline constexpr int kPackedChunks = 8;
constexpr int unpacked_chunks(Access access) { return access == Access::kElements ? 8 : 4; }

// In the forward pass, a row group takes one row and exits.
struct ForwardGrid {
  int threads_per_row;  // blockDim.x.
  int row_groups;       // blockDim.y.
  int chunks_each;      // The chunks of a whole row for each thread, rounded up.

  // For rows in fp32. With few rows, a row group has the most threads that have work. Otherwise it
  // has the fewest that hold the row, since more loads per thread hide more latency.
  static constexpr ForwardGrid unpacked(std::int64_t rows, std::int64_t columns, Access access) {
    const std::int64_t chunks = chunked_columns(access, columns) / width_of(access);
    const std::int64_t each = rows <= kFewRows ? 1 : unpacked_chunks(access);
    return of(row_group_size(access, ceil_div(chunks, each)), chunks);
  }

  // For packed rows, unless they are too long, or too short for the half warps of a PackedShare.
  static constexpr std::optional<ForwardGrid> packed(std::int64_t rows, std::int64_t columns,
                                                     Access access) {
    const std::int64_t chunks = chunked_columns(access, columns) / width_of(access);
    const ForwardGrid widest = unpacked(rows, columns, access);
    if (widest.threads_per_row < kHalfWarp ||
        chunks > std::int64_t{kMaxThreadsPerRow} * kPackedChunks) {
      return std::nullopt;
    }
    if (rows <= kFewRows) {
      return widest;
    }
    // A call of about one wave is all latency, which each of a thread's chunks adds to.
    const std::int64_t call_chunks = rows * chunks;
    if (call_chunks <= 2 * kWaveThreads) {
      return of(std::max(row_group_size(access, ceil_div<std::int64_t>(chunks, 2)), kHalfWarp),
                chunks);
    }
    // A row that fills its unpacked threads exactly gains only by the shorter code, and would lose
    // a twentieth in a long call.
    if (!is_ragged(access) && widest.threads_per_row < kMaxThreadsPerRow &&
        chunks == std::int64_t{widest.threads_per_row} * unpacked_chunks(access)) {
      return call_chunks <= kShortCallWaves * kWaveThreads ? std::optional(widest) : std::nullopt;
    }
    int threads =
        std::max(row_group_size(access, ceil_div<std::int64_t>(chunks, kPackedChunks)), kHalfWarp);
    // While an SM has eight CTAs to overlap, the loads of a full unpacked thread are enough. A
    // ragged row keeps the fewest threads, as each has more work besides its chunks.
    for (int more = row_group_size(access, threads + 1);
         !is_ragged(access) && more <= kCtaThreads && more <= chunks / unpacked_chunks(access);
         more = row_group_size(access, more + 1)) {
      threads = more;
    }
    return of(threads, chunks);
  }

 private:
  static constexpr std::int64_t kFewRows = 256;
  static constexpr std::int64_t kWaveThreads = 1 << 17;  // About what a large GPU holds at once.
  static constexpr std::int64_t kShortCallWaves = 16;
  static constexpr int kCtaThreads = 128;

  // Row groups of up to a warp share a CTA. A larger one is a CTA by itself.
  static constexpr ForwardGrid of(int threads, std::int64_t chunks) {
    return {threads, threads <= kWarpSize ? kCtaThreads / threads : 1,
            static_cast<int>(ceil_div<std::int64_t>(chunks, threads))};
  }
};

// A thread's chunks of a packed row. Each half warp has adjacent columns, so a thread's chunks are
// a constant distance apart, and their addresses cost no instructions.
struct PackedShare {
  int first_column;
  int reach;  // A chunk is the thread's if it starts less than this far from the first.

  static FREENORM_HOST_DEVICE constexpr int offset_of(int chunk) { return chunk * kHalfWarp * 8; }

  static FREENORM_HOST_DEVICE constexpr PackedShare of(const RowPiece& row, int chunks_each,
                                                       unsigned thread) {
    const int first =
        row.chunks_begin +
        static_cast<int>(thread / kHalfWarp * offset_of(chunks_each) + thread % kHalfWarp * 8);
    return {first, std::min(offset_of(chunks_each), row.chunks_end - first)};
  }

  [[nodiscard]] FREENORM_HOST_DEVICE constexpr bool has(int chunk) const {
    return offset_of(chunk) < reach;
  }
};

// The norm's backward pass over ragged rows has no registers left for the sums of a bias's
// gradient. With three fp32 inputs, it needs more shared memory than some GPUs have.
constexpr bool sums_grad_bias(Access access) { return !is_ragged(access); }
inline constexpr int kRaggedSharedBytes = 105 * 1024;

// In a persistent row loop, one CTA for each SM moves down the matrix, and a thread keeps its
// columns throughout. So it can sum them in registers. A unit of work is a part of the rows, which
// leaves one part of those sums.
struct StreamingGrid {
  // Single elements take more registers to load than chunks do.
  static constexpr int thread_columns(Access access) {
    return access == Access::kElements ? 8 : 16;
  }

  Access access;             // One that takes any dtypes.
  int threads_per_row;       // blockDim.x.
  int row_groups;            // blockDim.y: the rows that a CTA takes at once.
  int segments;              // gridDim.x: the CTAs across a row.
  int ctas_down = 0;         // gridDim.y. Zero for an empty matrix.
  bool in_clusters = false;  // The CTAs across a row form a cluster. See SplitRowGroup.
  int parts_per_cta = 1;

  // `resident_clusters` is that of DeviceFacts, or empty for a kernel that has no clusters. A CTA
  // has at most `cta_threads`, which are whole warps.
  static constexpr StreamingGrid of(std::int64_t rows, std::int64_t columns, Access access,
                                    int sm_count, std::span<const int> resident_clusters = {},
                                    int cta_threads = kMaxThreadsPerRow) {
    StreamingGrid grid = across(columns, access, cta_threads);
    int resident = grid.fit_to(sm_count, resident_clusters);
    if (resident == 0) {
      grid = across(columns, Access::kElements, cta_threads);
      resident = grid.fit_to(sm_count, resident_clusters);
    }
    grid.ctas_down = static_cast<int>(std::min<std::int64_t>(
        resident, columns > 0 ? ceil_div<std::int64_t>(rows, grid.row_groups) : 0));
    if (grid.ctas_down > 1) {
      grid.parts_per_cta = parts_in(rows / grid.ctas_down, columns / grid.segments);
    }
    return grid;
  }

  // Chooses whether to form clusters, and returns how many rows of CTAs can run at once. For ragged
  // rows that may be none.
  constexpr int fit_to(int sm_count, std::span<const int> resident_clusters) {
    in_clusters = 1 < segments && segments <= kMostCtasPerRow && !resident_clusters.empty() &&
                  resident_clusters[segments] > 0;
    const int resident =
        in_clusters ? resident_clusters[segments] : std::max(sm_count / segments, 1);
    // A thread keeps its columns only if its rows have the same lead, as those 8 apart do.
    return is_ragged(access) ? resident - resident % (8 / std::gcd(8, row_groups)) : resident;
  }

  // Spreads a row over segments and threads.
  static constexpr StreamingGrid across(std::int64_t columns, Access access,
                                        int cta_threads = kMaxThreadsPerRow) {
    const auto threads = std::max<std::int64_t>(
        ceil_div<std::int64_t>(chunked_columns(access, columns), thread_columns(access)), 1);
    const auto segments = static_cast<int>(ceil_div<std::int64_t>(threads, cta_threads));
    const auto wanted = static_cast<int>(ceil_div<std::int64_t>(threads, segments));
    const int whole = row_group_size(access, wanted);
    // Two row groups may share a warp, if the CTA then has room for more.
    const int halved = round_up(wanted, kHalfWarp);
    const int paired = cta_threads / (2 * halved) * 2;
    return wanted > kWarpSize && paired > cta_threads / whole
               ? StreamingGrid{access, halved, paired, segments}
               : StreamingGrid{access, whole, cta_threads / whole, segments};
  }

  // Each part costs a few microseconds, and writes and reads its sums. Beside another kernel, about
  // one part's time is lost. So the best number grows as the root of a CTA's elements.
  static constexpr int parts_in(std::int64_t rows, std::int64_t columns) {
    constexpr std::int64_t kFewestRows = 48;
    constexpr std::int64_t kElementsForOne = std::int64_t{96} * 1024;
    constexpr int kMostParts = 8;
    int parts = kMostParts;
    while (parts > 1 &&
           (rows < kFewestRows * parts || rows * columns < kElementsForOne * parts * parts)) {
      --parts;
    }
    return parts;
  }

  [[nodiscard]] constexpr int parts() const { return ctas_down * parts_per_cta; }

  [[nodiscard]] constexpr int warps() const { return threads_per_row * row_groups / kWarpSize; }

  // A CTA helps only those that have its columns.
  [[nodiscard]] constexpr WorkQueues queues() const {
    const int group_size = in_clusters ? segments : 1;
    return {.groups = ctas_down * segments / group_size,
            .group_size = group_size,
            .cluster_size = group_size,
            .kinds = segments / group_size,
            .has_claims = parts_per_cta > 1};
  }

  // Whether the segments of a row must leave their sums in memory.
  [[nodiscard]] constexpr bool takes_two_passes() const { return segments > 1 && !in_clusters; }

  [[nodiscard]] constexpr int segment_columns() const {
    return threads_per_row * thread_columns(access);
  }

  // The floats from one part of a set of column sums to the next.
  [[nodiscard]] constexpr int part_columns() const {
    return segments * segment_columns() + (is_ragged(access) ? kLooseSlots : 0);
  }

  // The size of the fp32 parts of one set of column sums.
  [[nodiscard]] constexpr std::int64_t parts_bytes() const {
    return std::int64_t{sizeof(float)} * parts() * part_columns();
  }
};

}  // namespace freenorm::detail
