// The long-KV forward kernel's producers, which load the tiles of q and the KV blocks that those
// see.
#pragma once

#include "attention/long_keys/tile_scheduler.cuh"
#include "attention/masks/lane_mask.cuh"
#include "attention/query_pipeline.cuh"

namespace freenorm::detail {

// The KV blocks that a work tile sees, from the sequence's last to its first.
struct KvRange {
  int entry;
  int head;
  int keys;  // The number of keys in the sequence.
  int q_head;
  Range rows;    // The positions of the queries.
  int list;      // The work tile's list in the boolean mask.
  Range places;  // The KV blocks' places in that list. With no such mask, they are their indices.

  [[nodiscard]] FREENORM_DEVICE bool exists() const { return places.size() > 0; }
};

// Describes a KV block. The producer works this out, as the consumers have no cycles to spare.
struct alignas(16) KvBlockRef {
  int position;           // The position of its first key.
  std::uint32_t bit_set;  // The boolean mask's, or kNoBits.
  bool is_cut;            // Some query misses some key, or a key lies before the sequence.
};

// Describes one warpgroup's tile of queries.
struct alignas(16) LongTileInfo {
  Span queries;
  int head;
  int position;  // The position of the tile's first row.
  int keys;
  int kv_blocks;  // At least one. Zero marks the end of the tiles.
  int split;
};

template <int kSize>
struct LongForwardProducer {
  using Queries = QueryPipeline<kSize, kLongWarpGroups, kLongWarpGroups, LongTileInfo>;
  static constexpr int kKeyStages = 128 * 1024 / HeadShape<kSize>::kKvBlockBytes;

  alignas(kSwizzleBytes) typename Queries::Tiles tiles;
  std::byte kv_blocks[kKeyStages][HeadShape<kSize>::kKvBlockBytes];
  KvBlockRef kv_refs[kKeyStages];  // Guarded by the stages of `keys`. That of a V is blank.
  Queries queries;
  RoundRobinPipeline<kKeyStages, 1> keys;  // K and V alternate.
  WorkTilePipeline<KvRange> kv_ranges;

  FREENORM_DEVICE void initialize() {
    queries.initialize();
    keys.initialize(kLongConsumerWarps);
    kv_ranges.initialize(1);
  }

  // load_queries and load_keys each take a whole warp.
  FREENORM_DEVICE void load_queries(const LongKeysParams& params, int seat, int peer_rank) {
    // Claiming two work tiles ahead hides the latency, but if they have many KV blocks, a peer
    // group might finish late.
    constexpr int kMostKvBlocksToClaimEarly = 4;
    std::uint32_t count = 0;
    for_each_claimed_slot(
        params, seat, [&](int, const WorkTileInfo& info, int split) FREENORM_INLINE_LAMBDA {
          if (info.is_valid() &&
              load_work_tile(params, info, split, peer_rank, count++) > kMostKvBlocksToClaimEarly) {
            queries.stages.producer_acquire(count * kLongWarpGroups);
          }
        });
    kv_ranges.post(count, {});
    queries.close(count * kLongWarpGroups);
  }

  FREENORM_DEVICE void load_keys(const LongKeysParams& params) {
    std::uint32_t count = 0;
    const auto& side = params.mask.by_query;
    kv_ranges.for_each([&](const KvRange& range) {
#pragma unroll 1
      for (int place = range.places.begin; place < range.places.end; ++place) {
        const MaskTile tile = side.at(range.list, place);
        const int position = first_position(tile.index, kKvBlockKeys);
        const bool is_cut = tile.is_partial || position < -range.keys ||
                            params.window.cuts(range.rows, {position, position + kKvBlockKeys});
        const std::uint32_t bit_set = side.bits_to_apply(range.list, tile, range.q_head);
        prefetch_bits(side, bit_set);
        const HeadCoord coord{range.entry, range.head, range.keys + position, 0};
        load_kv<Major::K>(params.k, coord, count++, {position, bit_set, is_cut});
        load_kv<Major::MN>(params.v, coord, count++, {});
      }
    });
  }

 private:
  // Loads a work tile's queries, and returns its number of KV blocks. A sequence's last queries
  // come first: under a causal mask, they take the longest.
  FREENORM_DEVICE int load_work_tile(const LongKeysParams& params, const WorkTileInfo& info,
                                     int split, int peer_rank, std::uint32_t count) {
    const int head = info.head + peer_rank;
    const Span all = Span::of(params.keys, info.sequence);
    const Range rows = info.span.positions(info.rank);
    const int list = params.mask.by_query.list_of(info.sequence, rows.begin);
    Range seen = as_uniform_struct(params.mask.by_query.places(
        list, params.window.tiles_seen(rows, all.length, kKvBlockKeys)));
    if (params.splits.of_tokens > 1) {
      seen = Split{split, params.splits.of_tokens}.share_of(seen);
    }
    if (seen.size() == 0) {  // A KV block of zeros spares the consumers a special case.
      seen = {all.work_tiles(), all.work_tiles() + 1};
    }
    kv_ranges.post(
        count, {all.entry, head / params.q_heads_per_kv_head, all.length, head, rows, list, seen});
#pragma unroll 1
    for (int warpgroup = 0; warpgroup < kLongWarpGroups; ++warpgroup) {
      const int position = first_position(info.rank, kWorkTileRows) + warpgroup * kTileRows;
      queries.load(count * kLongWarpGroups + warpgroup, params.q,
                   {info.span.entry, head, info.span.length + position, 0}, tiles,
                   {info.span, head, position, all.length, seen.size(), split});
    }
    return seen.size();
  }

  template <Major kMajor>
  FREENORM_DEVICE void load_kv(const CUtensorMap& map, HeadCoord coord, std::uint32_t count,
                               KvBlockRef ref) {
    keys.produce(count, HeadShape<kSize>::kKvBlockBytes, [&](Barrier& full) {
      load_kv_block<kSize, kMajor>(map, coord, kv_blocks[keys.stage_of(count)], full);
      kv_refs[keys.stage_of(count)] = ref;
    });
  }
};

}  // namespace freenorm::detail
