// The format of a reduced boolean mask.
//
// The forward kernel walks along the keys, and the backward kernel along the queries, so a mask has
// a side for each. A side's rows come in work tiles, and its columns in tiles, both counted from
// the sequence's end. Each work tile has a list of the tiles that are not empty. Each tile has its
// bits, in the order of the lanes that apply them, but only a partial tile's are read.
//
// All heads share the lists: a tile is empty, or full, only if it is so in every head.
#pragma once

#include <cstdint>

#include "attention/masks/window_mask.h"
#include "device/warp.h"
#include "freenorm/attention_mask.h"

namespace freenorm::detail {

// Stands for the bits of a tile that is full.
inline constexpr std::uint32_t kNoBits = ~0U;

struct MaskTile {
  int index;
  bool is_partial;

  [[nodiscard]] FREENORM_HOST_DEVICE int packed() const { return 2 * index + (is_partial ? 1 : 0); }
  static FREENORM_HOST_DEVICE MaskTile unpacked(int entry) {
    return {entry >> 1, (entry & 1) != 0};
  }
};

// `kColumns` is the width of a tile. A side whose `lists` are null stands for no mask.
template <int kColumns>
struct MaskSide {
  static constexpr int kLanes = kLongConsumerWarps * kWarpSize;
  static constexpr int kLaneWords = kWorkTileRows * kColumns / kLanes / 32;

  // Each list has `tiles + 1` packed MaskTiles, of which the last lies before the sequence. Then
  // come as many ranks: for each tile, the number of earlier ones that are listed.
  int* lists;
  std::uint32_t* bits;  // [lists, tiles, heads, kLanes, kLaneWords]
  int batch;
  int work_tiles;
  int tiles;
  int heads;
  bool repeats_tile;  // The first tile stands for all, of which there may be any number.

  [[nodiscard]] FREENORM_HOST_DEVICE bool exists() const { return lists != nullptr; }
  [[nodiscard]] FREENORM_HOST_DEVICE int list_count() const { return batch * work_tiles; }
  [[nodiscard]] std::int64_t list_words() const {
    return std::int64_t{2} * list_count() * (tiles + 1);
  }
  [[nodiscard]] std::int64_t bit_words() const {
    return std::int64_t{list_count()} * tiles * heads * kLanes * kLaneWords;
  }

  // The list of the work tile that holds `position`, in an entry of the batch.
  [[nodiscard]] FREENORM_HOST_DEVICE int list_of(int entry, int position) const {
    return (batch > 1 ? entry * work_tiles : 0) + (work_tiles > 1 ? ~position / kWorkTileRows : 0);
  }

  [[nodiscard]] FREENORM_HOST_DEVICE int* entries(int list) const {
    return lists + std::int64_t{2} * list * (tiles + 1);
  }
  [[nodiscard]] FREENORM_HOST_DEVICE int* ranks(int list) const {
    return entries(list) + tiles + 1;
  }

  // Numbers the sets of bits, of which each head of each tile has one.
  [[nodiscard]] FREENORM_HOST_DEVICE std::uint32_t bit_set(int list, int tile, int head) const {
    return (static_cast<std::uint32_t>(list) * tiles + (repeats_tile ? 0 : tile)) * heads +
           (heads > 1 ? head : 0);
  }

  [[nodiscard]] FREENORM_HOST_DEVICE std::uint32_t* lane_bits(std::uint32_t set, int lane) const {
    return bits + (std::int64_t{set} * kLanes + lane) * kLaneWords;
  }

  // The places in a list of those among `range` of the tiles that are not empty.
  [[nodiscard]] FREENORM_HOST_DEVICE Range places(int list, Range range) const {
    if (!exists()) {
      return range;
    }
    if (repeats_tile) {
      return ranks(list)[1] > 0 ? range : Range{0, 0};
    }
    return {ranks(list)[range.begin], ranks(list)[range.end]};
  }

  // Called by a whole warp. The tile at a place in a list.
  [[nodiscard]] FREENORM_HOST_DEVICE MaskTile at(int list, int place) const {
    if (!exists()) {
      return {place, false};
    }
    const MaskTile tile = MaskTile::unpacked(as_uniform(entries(list)[repeats_tile ? 0 : place]));
    return {repeats_tile ? place : tile.index, tile.is_partial};
  }

  [[nodiscard]] FREENORM_HOST_DEVICE std::uint32_t bits_to_apply(int list, MaskTile tile,
                                                                 int head) const {
    return tile.is_partial ? bit_set(list, tile.index, head) : kNoBits;
  }
};

constexpr bool is_empty(const MaskShape& shape) {
  return shape.batch == 0 || shape.heads == 0 || shape.queries == 0 || shape.keys == 0;
}

struct BlockMask {
  MaskSide<kKvBlockKeys> by_query;
  MaskSide<kTileRows> by_key;

  // Lays the mask out in `memory`, which may be null to find its size. An empty mask has no
  // lists, as no kernel writes them.
  static BlockMask of(const MaskShape& shape, void* memory) {
    const auto batch = static_cast<int>(shape.batch);
    const auto heads = static_cast<int>(shape.heads);
    const auto queries = static_cast<int>(ceil_div<std::int64_t>(shape.queries, kWorkTileRows));
    const auto keys = static_cast<int>(ceil_div<std::int64_t>(shape.keys, kWorkTileRows));
    BlockMask mask{
        {nullptr, nullptr, batch, queries, keys, heads, false},
        {nullptr, nullptr, batch, keys, queries * kLongWarpGroups, heads, shape.queries == 1}};
    if (memory != nullptr && !is_empty(shape)) {
      mask.by_query.bits = static_cast<std::uint32_t*>(memory);
      mask.by_key.bits = mask.by_query.bits + mask.by_query.bit_words();
      mask.by_query.lists = reinterpret_cast<int*>(mask.by_key.bits + mask.by_key.bit_words());
      mask.by_key.lists = mask.by_query.lists + mask.by_query.list_words();
    }
    return mask;
  }

  [[nodiscard]] std::int64_t words() const {
    return by_query.bit_words() + by_key.bit_words() + by_query.list_words() + by_key.list_words();
  }
};

}  // namespace freenorm::detail
