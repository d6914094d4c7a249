// One kernel writes each tile's bits, and leaves its kind in the place of its rank. A second turns
// the kinds into lists.
#include "attention/masks/reduce_mask.h"
#include "device/launch.cuh"
#include "warp/fragment.cuh"

namespace freenorm::detail {
namespace {

constexpr int kThreads = kLongConsumerWarps * kWarpSize;

// A tile's kind has either of these bits, or both if the tile is partial.
constexpr int kSeesSome = 1;
constexpr int kMissesSome = 2;

// 128 queries by 128 keys of one head, in shared memory. All threads call each member.
class MaskBlock {
 public:
  // A query or a key before the sequence repeats the first, and so changes no kind.
  FREENORM_DEVICE void load(const AttentionMask& mask, const bool* head, int query_tile,
                            int key_tile) {
    const auto index = [](std::int64_t length, int tile, int offset) {
      return max(length + first_position(tile, kWorkTileRows) + offset, std::int64_t{0});
    };
    __syncthreads();  // Guards overwriting the previous head's bits.
#pragma unroll 4
    for (int query = threadIdx.x / kWarpSize; query < kWorkTileRows; query += kLongConsumerWarps) {
      const bool* row = head + index(mask.shape.queries, query_tile, query) * mask.query_stride;
#pragma unroll
      for (int word = 0; word < kRowWords; ++word) {
        const std::int64_t key = index(mask.shape.keys, key_tile, word * kWarpSize + lane_index());
        const std::uint32_t bits = __ballot_sync(kWholeWarp, row[key * mask.key_stride]);
        if (lane_index() == 0) {
          words_[query][word] = bits;
        }
      }
    }
    __syncthreads();  // Guards reading them.
  }

  [[nodiscard]] FREENORM_DEVICE std::uint32_t sees(int query, int key) const {
    return words_[query][key / kWarpSize] >> key % kWarpSize & 1;
  }

 private:
  static constexpr int kRowWords = kWorkTileRows / kWarpSize;

  std::uint32_t words_[kWorkTileRows][kRowWords];
};

// Called by all threads. Writes a tile's bits as LaneMask reads them, and returns the tile's kind.
template <int kColumns, class Sees>
FREENORM_DEVICE int write_tile(const MaskSide<kColumns>& side, int list, int tile, int head,
                               Sees sees) {
  constexpr int kRowBits = kColumns / kQuadSize;
  std::uint32_t* words = side.lane_bits(side.bit_set(list, tile, head), threadIdx.x);
  std::uint32_t any = 0;
  std::uint32_t all = ~0U;
#pragma unroll
  for (int word = 0; word < side.kLaneWords; ++word) {
    std::uint32_t bits = 0;
#pragma unroll
    for (int bit = 0; bit < 32; ++bit) {
      const int half = (32 * word + bit) / kRowBits;
      const int row = threadIdx.x / kWarpSize * kWarpRows + fragment_row(half);
      bits |= sees(row, fragment_column(bit % kRowBits / 2) + bit % 2) << bit;
    }
    words[word] = bits;
    any |= bits;
    all &= bits;
  }
  return (__syncthreads_or(any != 0) != 0 ? kSeesSome : 0) |
         (__syncthreads_or(all != ~0U) != 0 ? kMissesSome : 0);
}

// A CTA has 128 queries by 128 keys, in every head.
__global__ __launch_bounds__(kThreads, 2) void write_mask_tiles(const AttentionMask mask,
                                                                const BlockMask reduced) {
  __shared__ MaskBlock block;
  const auto& [by_query, by_key] = reduced;
  const int key_tile = blockIdx.x % by_query.tiles;
  const int query_list = blockIdx.x / by_query.tiles;
  const int query_tile = query_list % by_query.work_tiles;
  const int entry = query_list / by_query.work_tiles;
  const int key_list = entry * by_key.work_tiles + key_tile;
  int kinds[kLongWarpGroups] = {};
  for (int head = 0; head < by_query.heads; ++head) {
    block.load(mask, mask.data + entry * mask.batch_stride + head * mask.head_stride, query_tile,
               key_tile);
    write_tile(by_query, query_list, key_tile, head,
               [&](int query, int key) { return block.sees(query, key); });
#pragma unroll
    for (int part = 0; part < kLongWarpGroups; ++part) {
      const int first = kWorkTileRows + first_position(part, kTileRows);
      kinds[part] |= write_tile(by_key, key_list, query_tile * kLongWarpGroups + part, head,
                                [&](int key, int query) { return block.sees(first + query, key); });
    }
  }
  if (threadIdx.x == 0) {
    by_query.ranks(query_list)[key_tile] = kinds[0] | kinds[1];
    for (int part = 0; part < kLongWarpGroups; ++part) {
      by_key.ranks(key_list)[query_tile * kLongWarpGroups + part] = kinds[part];
    }
  }
}

// Called by a whole warp.
template <int kColumns>
FREENORM_DEVICE void write_list(const MaskSide<kColumns>& side, int list) {
  int* ranks = side.ranks(list);
  int listed = 0;
  for (int first = 0; first <= side.tiles; first += kWarpSize) {
    const int tile = first + lane_index();
    const int kind = tile < side.tiles ? ranks[tile] : 0;
    const std::uint32_t seen = __ballot_sync(kWholeWarp, (kind & kSeesSome) != 0);
    const int rank = listed + __popc(seen & ((1U << lane_index()) - 1));
    if (tile <= side.tiles) {
      ranks[tile] = rank;
    }
    if ((kind & kSeesSome) != 0 || tile == side.tiles) {
      side.entries(list)[tile == side.tiles ? tile : rank] =
          MaskTile{tile, (kind & kMissesSome) != 0}.packed();
    }
    listed += __popc(seen);
  }
}

// A CTA is one warp, and has one list.
__global__ __launch_bounds__(kWarpSize) void write_mask_lists(const BlockMask reduced) {
  const int list = blockIdx.x;
  const int query_lists = reduced.by_query.list_count();
  list < query_lists ? write_list(reduced.by_query, list)
                     : write_list(reduced.by_key, list - query_lists);
}

}  // namespace

cudaError_t launch_reduce_mask(const AttentionMask& mask, const BlockMask& reduced,
                               cudaStream_t stream) {
  const auto& [by_query, by_key] = reduced;
  const cudaError_t error =
      launch_plain(write_mask_tiles, {dim3(by_query.list_count() * by_query.tiles), dim3(kThreads)},
                   stream, mask, reduced);
  return error != cudaSuccess
             ? error
             : launch_plain(write_mask_lists,
                            {dim3(by_query.list_count() + by_key.list_count()), dim3(kWarpSize)},
                            stream, reduced);
}

}  // namespace freenorm::detail
