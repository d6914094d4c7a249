// A KV block, which is 128 keys of K or V in shared memory, and the products that the forward and
// backward passes take with it.
#pragma once

#include "attention/tiles.h"
#include "hopper/tma.cuh"
#include "hopper/wgmma.cuh"

namespace freenorm::detail {

// A square holds a warpgroup's 64 keys by a tile's 64 rows, or those rows by one box of columns.
using Square = Accumulator<kBoxColumns>;
static_assert(kBoxColumns == kTileRows);

// A whole warpgroup calls each member that starts a product.
template <class Element, int kSize>
struct KvBlock : HeadShape<kSize> {
  using HeadShape<kSize>::kBoxes;

  // Forward: `scores = n @ K.T`, with K loaded K-major.
  static FREENORM_DEVICE void start_scores(Accumulator<kKvBlockKeys>& scores,
                                           const PackedFragment<kSize>& n, const std::byte* k) {
    start_from_registers<Major::K>(scores, n, k, false);
  }

  // Forward: `rows (+)= probs @ V`, with V loaded MN-major.
  static FREENORM_DEVICE void start_values(Accumulator<kSize>& rows,
                                           const PackedFragment<kKvBlockKeys>& probs,
                                           const std::byte* v, bool accumulate) {
    start_from_registers<Major::MN>(rows, probs, v, accumulate);
  }

  // Backward: `product = kv_block @ tile.T` for the keys of one warpgroup, with K or V loaded
  // K-major.
  static FREENORM_DEVICE void start_with_tile(Square& product, const std::byte* kv_block,
                                              int warpgroup, const std::byte* tile) {
    const BoxDescriptor a(kv_block + warpgroup * kBoxBytes);
    const BoxDescriptor b(tile);
    wgmma_async_boxes<Element, kBoxes, Major::K>(
        product, [&](int box) { return a + box * kKeyBoxes * kBoxBytes; },
        [&](int box) { return b + box * kBoxBytes; }, false);
  }

  // `total (+)= a @ tile`, where `a` is a square in registers or in shared memory.
  template <class A>
  static FREENORM_DEVICE void start_adding(Accumulator<kSize>& total, const A& a,
                                           const std::byte* tile, bool accumulate) {
    wgmma_async_boxes<Element, 1, Major::MN>(
        total, [&](int) { return a; }, [&](int) { return BoxDescriptor(tile); }, accumulate);
  }

  // One box of `grad_n (+)= grad_scores.T @ K`. The scores' gradient has a line for each key.
  static FREENORM_DEVICE void start_grad_n(Square& grad_n, const std::byte* grad_scores,
                                           const std::byte* k, int column_box, bool accumulate) {
    const BoxDescriptor a(grad_scores);
    const BoxDescriptor b(k + column_box * kKeyBoxes * kBoxBytes);
    wgmma_async_boxes<Element, kKeyBoxes, Major::MN, Major::MN>(
        grad_n, [&](int box) { return a + box * kBoxBytes; },
        [&](int box) { return b + box * kBoxBytes; }, accumulate);
  }

 private:
  template <Major kMajor, int kColumns, int kK>
  static FREENORM_DEVICE void start_from_registers(Accumulator<kColumns>& product,
                                                   const PackedFragment<kK>& a,
                                                   const std::byte* kv_block, bool accumulate) {
    const BoxDescriptor b(kv_block);
    wgmma_async_boxes<Element, kK / kBlockK, kMajor>(
        product, [&](int box) { return a.template part<kBlockK>(box); },
        [&](int box) { return b + box * kColumns * kLineBytes; }, accumulate);
  }
};

// Calls `function(coord, its place in shared memory)` for each box of the KV block at `first`. The
// boxes of one K-block of the product are adjacent.
template <int kSize, Major kMajor, class Function>
FREENORM_DEVICE void for_each_key_box(HeadCoord first, Function function) {
  constexpr int kBoxes = HeadShape<kSize>::kBoxes;
#pragma unroll
  for (int key = 0; key < kKeyBoxes; ++key) {
#pragma unroll
    for (int column = 0; column < kBoxes; ++column) {
      function(HeadCoord{first.entry, first.head, first.row + key * kBoxRows, column * kBoxColumns},
               (kMajor == Major::K ? column * kKeyBoxes + key : key * kBoxes + column) * kBoxBytes);
    }
  }
}

// One lane calls load_kv_block or load_tile.
template <int kSize, Major kMajor>
FREENORM_DEVICE void load_kv_block(const CUtensorMap& map, HeadCoord first, std::byte* kv_block,
                                   Barrier& landed) {
  for_each_key_box<kSize, kMajor>(first, [&](HeadCoord coord, int place) {
    tma_load_head(map, coord, kv_block + place, landed);
  });
}

template <int kSize>
FREENORM_DEVICE void load_tile(const CUtensorMap& map, HeadCoord first, std::byte* tile,
                               Barrier& landed) {
#pragma unroll
  for (int box = 0; box < HeadShape<kSize>::kBoxes; ++box) {
    tma_load_head(map, {first.entry, first.head, first.row, box * kBoxColumns},
                  tile + box * kBoxBytes, landed);
  }
}

}  // namespace freenorm::detail
